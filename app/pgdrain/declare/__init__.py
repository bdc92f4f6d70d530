"""What an application declares: jobs, their settings, schedules and handlers."""
