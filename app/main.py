"""What Vercel and `uvicorn main:app` load: the reference service, set up from the environment."""

from guestcraft import service
from pgdrain.http import create_app

app = create_app(service)
