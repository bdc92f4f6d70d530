"""Jobs: frozen pydantic models that hold identifiers only."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, get_args

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError
from pydantic_core import CoreSchema, core_schema

from pgdrain.declare.fields import Shape, in_utc, shape_of
from pgdrain.declare.ids import Identifier
from pgdrain.declare.spec import Spec
from pgdrain.errors import DefinitionError, PayloadError

LARGEST_PAYLOAD = 65_536

# Pydantic's own messages that quote nothing of the input. A validator's message might.
_PLAIN_ERRORS = {
    name
    for name in get_args(core_schema.ErrorType)
    if name not in ("value_error", "assertion_error") and "parsing" not in name
}


class Job(BaseModel):
    """Base of `WorkspaceJob` and `SystemJob`. A subclass with no `spec` is a base for others."""

    model_config = ConfigDict(
        frozen=True,
        strict=True,
        extra="forbid",
        validate_default=True,
        hide_input_in_errors=True,
        defer_build=True,  # so that our refusals come before pydantic's
    )

    spec: ClassVar[Spec]

    if not TYPE_CHECKING:  # type checkers keep the signature that the fields give

        def __init__(self, /, **fields: Any) -> None:
            try:
                self.__pydantic_validator__.validate_python(fields, self_instance=self)
                return
            except ValidationError as error:
                problem = _explain(type(self), error)
            raise PayloadError(problem)  # out here, it does not chain to the error with the values

        __init__.__pydantic_base_init__ = True  # validating JSON need not call it

        def __setattr__(self, name: str, value: object) -> None:
            if not name.startswith("_"):  # pydantic's own refusal would quote the value
                raise PayloadError(f"{type(self).__name__} is frozen. Make a new job instead.")
            super().__setattr__(name, value)

    @classmethod
    def __get_pydantic_core_schema__(
        cls, source: type[BaseModel], handler: GetCoreSchemaHandler, /
    ) -> CoreSchema:
        schema: CoreSchema = in_utc(handler(source), handler.resolve_ref_schema)
        return schema

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        if cls.__module__ == __name__:
            return
        fields = shapes(cls)
        if hasattr(cls, "spec"):
            _check_spec(cls, fields)

    @classmethod
    def from_payload(cls, payload: str | bytes) -> Self:
        """Read a stored payload, or raise `PayloadError`."""
        try:
            return cls.model_validate_json(payload)
        except ValidationError as error:
            problem = _explain(cls, error)
        raise PayloadError(problem)


class WorkspaceJob(Job):
    """A job that runs in one tenant's context. It must declare `workspace_id`."""


class SystemJob(Job):
    """A job with no tenant: row-level security shows it nothing."""


def payload_of(job: Job) -> str:
    """A job's JSON, checked again because `model_copy` and `model_construct` check nothing."""
    return payloads_of([job])[0].decode()


def payloads_of(jobs: Sequence[Job]) -> list[bytes]:
    """The same for several jobs of one class."""
    job, cls = jobs[0], type(jobs[0])
    if not isinstance(job, Job) or not hasattr(cls, "spec"):
        given = f"the class {job.__name__}" if isinstance(job, type) else f"a {cls.__name__}"
        raise PayloadError(
            f"Expected a job, and got {given}. Pass an instance of a WorkspaceJob or SystemJob "
            "class that has a spec."
        )
    check, write = cls.__pydantic_validator__.validate_python, cls.__pydantic_serializer__.to_json
    try:
        payloads = [write(check(job.__dict__), warnings=False) for job in jobs]
    except ValidationError as error:
        problem = _explain(cls, error)
    except ValueError:
        problem = f"{cls.__name__} holds a value that its fields do not allow."
    else:
        if max(map(len, payloads)) <= LARGEST_PAYLOAD:
            return payloads
        problem = f"{cls.__name__} is over 64 KiB. Store the list and pass its id."
    raise PayloadError(problem)


def shapes(cls: type[Job]) -> dict[str, Shape]:
    """Describe each field of a job, or refuse the class."""
    if "spec" in cls.model_fields:
        raise DefinitionError(f"{cls.__name__}.spec is not a field. Remove its annotation.")
    for name in cls.model_computed_fields:
        raise DefinitionError(f"{cls.__name__}.{name} would be stored. Use a plain @property.")
    if cls.model_config.get("extra") != "forbid" or cls.model_config.get("alias_generator"):
        raise DefinitionError(
            f"{cls.__name__} must refuse unknown keys and keep its field names. Remove `extra` "
            "and `alias_generator` from its model_config."
        )
    hooks = cls.__pydantic_decorators__
    validators = hooks.field_validators | hooks.model_validators
    early = [name for name, hook in validators.items() if hook.info.mode != "after"]
    for name in (*early, *hooks.field_serializers, *hooks.model_serializers):
        raise DefinitionError(
            f"{cls.__name__}.{name} changes how the payload is read or written. A job may have "
            'validators with mode="after" only.'
        )
    result = {}
    for name, field in cls.model_fields.items():
        label = f"{cls.__name__}.{name}"
        if field.validation_alias or field.serialization_alias or field.exclude:
            raise DefinitionError(
                f"{label} must be stored under its name. Remove alias or exclude."
            )
        result[name] = shape_of(label, field.annotation, field.metadata)
    return result


def policy_of(cls: type[Job]) -> dict[str, dict[str, object]]:
    """A job's singleton, limit and rate in their common form: so many slots per key."""
    spec = cls.spec
    policy: dict[str, dict[str, object]] = {}
    if spec.singleton:
        per = {"workspace_id"} if issubclass(cls, WorkspaceJob) else set()
        per.update(() if spec.singleton is True else spec.singleton)
        policy["singleton"] = {"slots": 1, "per": sorted(per)}
    if limit := spec.concurrency:
        policy["limit"] = {"slots": limit.count, "per": sorted(set(limit.per))}
    if rate := spec.rate:
        period = rate.every.total_seconds()
        policy["rate"] = {"slots": rate.count, "per": sorted(set(rate.per)), "period": period}
    return policy


def _check_spec(cls: type[Job], fields: dict[str, Shape]) -> None:
    name, spec = cls.__name__, cls.spec
    if not isinstance(spec, Spec):
        raise DefinitionError(f'{name}.spec must be a Spec("area.name", timeout=...).')
    if "spec" not in vars(cls):
        raise DefinitionError(f"{name} inherits the name {spec.name}. Give it a spec of its own.")

    if issubclass(cls, WorkspaceJob) == issubclass(cls, SystemJob):
        raise DefinitionError(f"{name} must extend either WorkspaceJob or SystemJob.")
    if issubclass(cls, SystemJob):
        if "workspace_id" in fields:
            raise DefinitionError(
                f"{name}.workspace_id would not set a tenant on a SystemJob. Extend WorkspaceJob."
            )
    elif not fields.get("workspace_id", Shape()).is_id:
        raise DefinitionError(
            f"{name} needs a workspace_id that is one id or an int, such as `workspace_id: UUID`. "
            "A job with no tenant extends SystemJob."
        )

    for option, per in (
        ("singleton", () if isinstance(spec.singleton, bool) else spec.singleton),
        ("concurrency", spec.concurrency.per if spec.concurrency else ()),
        ("rate", spec.rate.per if spec.rate else ()),
    ):
        for field in per:
            if field not in fields:
                raise DefinitionError(
                    f"{name} has no field {field!r} for its {option}. "
                    f"Choose from: {', '.join(fields) or 'none'}."
                )


def _explain(cls: type[Job], error: ValidationError) -> str:
    """Say what is wrong without the values or unknown keys, which may be personal data."""
    problems = []
    for item in error.errors(include_input=False, include_url=False):
        field = item["loc"][0] if item["loc"] else None
        if item["type"] == "extra_forbidden":
            problems.append(f"it has an unknown key (its fields: {', '.join(cls.model_fields)})")
        elif item["type"] in ("json_invalid", "model_type"):
            problems.append("it is not a JSON object")
        elif field not in cls.model_fields:
            problems.append("it fails its own check")
        elif item["type"] == "string_pattern_mismatch":
            marks = [m for m in cls.model_fields[str(field)].metadata if isinstance(m, Identifier)]
            problems.append(f"{field} is not {f'a {marks[-1]}' if marks else 'the id it declares'}")
        elif item["type"] not in _PLAIN_ERRORS:
            problems.append(f"{field} fails its check")
        else:
            problems.append(f"{field}: {item['msg'].removeprefix('Input ')}")
    return f"{cls.__name__} is not valid: {'; '.join(dict.fromkeys(problems))}."
