"""All that users can rely on, as lines of the form `subject: fact`.

A release is compatible with an earlier one if it still gives each of that one's lines, and requires
nothing new of a subject that it had. Wording, annotations and private names are in no line.
"""

import dataclasses
import enum
import inspect
import json
import pkgutil
import typing
from importlib import import_module

import pyarrow as pa
import pyarrow.parquet as pq
import typer
from prometheus_client.parser import text_string_to_metric_families

import tokentape
from tests.support.exports import index_of, manifest_of, rows_of
from tests.support.toy import user
from tests.versions import traffic
from tokentape.cli.main import app

_REQUIRES = ": requires "


def broken(released, today):
    """Return the released lines that no longer hold, and today's new demands."""
    subjects = {line.partition(": ")[0] for line in released}
    lost = {f"gone: {line}" for line in released - today if _REQUIRES not in line}
    new = {f"new: {line}" for line in today - released if line.partition(_REQUIRES)[0] in subjects}
    return sorted(lost | new)


def commands():
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        subject = f"tokentape {name}".strip()
        yield f"{subject}: exists"
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        for parameter in command.params:
            flags = [*parameter.opts, *parameter.secondary_opts]
            if parameter in arguments:
                flags = [f"argument {arguments.index(parameter)}"]
            if parameter.required:
                yield f"{subject}{_REQUIRES}{flags[0]}"
            for flag in flags:
                yield from (f"{subject}: {flag} {fact}" for fact in _option(parameter))
    for parameter in root.commands["serve"].params:
        try:
            tokentape.create_app(**{parameter.name: None})
        except ValueError:  # It knew the keyword, and went on to miss an upstream.
            yield f"create_app: takes {parameter.name}"
        except TypeError:
            pass


def _option(parameter):
    yield "is a switch" if getattr(parameter, "is_flag", False) else "takes a value"
    if parameter.multiple:
        yield "may be repeated"
    variables = parameter.envvar or []
    yield from (f"reads {name}" for name in ([variables] if type(variables) is str else variables))
    if not parameter.required:
        yield f"defaults to {json.dumps(parameter.default, default=str)}"
    if hasattr(parameter, "type_descriptor"):
        choices = _choices(parameter.type_descriptor.annotation)
    else:  # An older Typer, which builds on Click.
        choices = getattr(parameter.type, "choices", ())
    yield from (f"may be {choice}" for choice in choices)


def _choices(kind):
    if isinstance(kind, enum.EnumType):
        return [member.value for member in kind]
    if typing.get_origin(kind) is typing.Literal:
        return typing.get_args(kind)
    return [choice for part in typing.get_args(kind) for choice in _choices(part)]


# Each kind is found by one of its values, so that its enum may move or be renamed.
_REASONS = {
    "attribution failure": "labels_unproved",
    "evidence problem": "ids_conflict",
    "grouped_by": "previous_response_id",
    "left out": "no_advantage",
    "preserve-history reason": "first_turn",
    "protocol": "completions",
    "remedy": "preserve_and_restore",
    "span kind": "tool_schema",
    "split kind": "reply_retokenized",
    "status": "disconnected",
}


def reasons():
    for found in pkgutil.walk_packages(tokentape.__path__, "tokentape."):
        if found.name.endswith("__main__") or ".migrations." in found.name:
            continue
        try:
            members = vars(import_module(found.name)).values()
        except ImportError:  # It is for an optional dependency.
            continue
        for kind in (member for member in members if isinstance(member, enum.EnumType)):
            values = [member.value for member in kind]
            for subject in (subject for subject, one in _REASONS.items() if one in values):
                yield from (f"{subject}: may be {value}" for value in values)


_PROTOCOLS = {"__iter__", "__aiter__", "__len__", "__getitem__", "__enter__", "__aenter__"}


def library():
    exported = {name: getattr(tokentape, name) for name in tokentape.__all__}
    for name, value in exported.items():
        yield f"tokentape: has {name}"
        yield from (f"{name}: includes {member.__name__}" for member in typing.get_args(value))
        if isinstance(value, enum.EnumType):
            yield from (f"{name}: {member.name} is {member.value}" for member in value)
        elif inspect.isclass(value):
            for base in value.__mro__[1:-1]:
                if base.__module__ == "builtins" or base in exported.values():
                    yield f"{name}: is a {base.__name__}"
            yield from _members(name, value)
            if inspect.isfunction(value.__init__):
                yield from _signature(f"{name}()", value.__init__, skip=1)
        elif inspect.isfunction(value):
            yield from _signature(f"{name}()", value)
    yield from _members("ApiError", tokentape.ApiError(""))


def _members(subject, value):
    """`value` is a class or an instance."""
    kind = value if inspect.isclass(value) else type(value)
    inherited = {n for base in kind.__mro__ if base.__module__ == "builtins" for n in vars(base)}
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    for name in {*dir(value), *(field.name for field in fields)}:
        if name in _PROTOCOLS or not (name.startswith("_") or name in inherited):
            yield f"{subject}: has {name}"
            member = getattr(kind, name, None)
            if name not in _PROTOCOLS and (inspect.isfunction(member) or inspect.ismethod(member)):
                is_static = isinstance(inspect.getattr_static(kind, name), staticmethod)
                skip = int(inspect.isfunction(member) and not is_static)
                yield from _signature(f"{subject}.{name}()", member, skip)


def _signature(subject, function, skip=0):
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    if any(p.name.startswith("_") and p.default is p.empty for p in parameters):
        return  # Only Tokentape can call it.
    yield f"{subject}: is {'awaited' if inspect.iscoroutinefunction(function) else 'called'}"
    for position, p in enumerate(parameters):
        if p.kind is p.VAR_KEYWORD:
            is_listed = typing.get_origin(p.annotation) is typing.Unpack
            names = typing.get_args(p.annotation)[0].__annotations__ if is_listed else ["**"]
            yield from (f"{subject}: takes {name}" for name in names)
        elif not p.name.startswith("_"):
            if p.kind is not p.POSITIONAL_ONLY:
                yield f"{subject}: takes {p.name}"
            if p.kind is not p.KEYWORD_ONLY:
                yield f"{subject}: takes {p.name} at {position}"
            if p.default is p.empty:
                yield f"{subject}{_REQUIRES}{p.name}"
            elif isinstance(p.default, str | int | float | tuple | None):
                yield f"{subject}: {p.name} defaults to {json.dumps(p.default)}"


def server(start, engine, folder):
    """What a running server and the commands on its store answer."""
    session = traffic.Session(start, engine, folder / "data")
    traffic.rollouts(session)
    yield from _openapi(session.tape.get("/openapi.json").json())
    yield from _viewer(session.tape)
    yield from _results(session.tape)
    yield from _exports(session, folder / "out")
    for arguments in (["list"], ["show", "retried"], ["show", "retried", "--tokens"]):
        printed = json.loads(session.command(*arguments, "--json"))
        yield from _fields(f"tokentape {' '.join(arguments)} --json", printed)
    yield from _proxy(session)
    yield from _rest(session)
    for family in text_string_to_metric_families(session.tape.get("/metrics").text):
        if not family.name.endswith("_created"):
            yield f"metric {family.name}: is a {family.type}"
            yield from (f"metric {family.name}: has {n}" for s in family.samples for n in s.labels)


def _openapi(document):
    def described(subject, place, schema, *, is_input):
        if "$ref" in schema:
            schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]] | schema
        yield f"{subject}: has {place}"
        yield from (f"{subject}: {place} may be {value}" for value in schema.get("enum", ()))
        if is_input and "default" in schema:
            yield f"{subject}: {place} defaults to {json.dumps(schema['default'])}"
        if is_input:
            yield from (f"{subject}{_REQUIRES}{place}.{n}" for n in schema.get("required", ()))
        parts = [(place, choice) for choice in schema.get("anyOf", ())]
        parts += [(f"{place}[]", schema["items"])] if "items" in schema else []
        parts += [(f"{place}.{name}", part) for name, part in schema.get("properties", {}).items()]
        for where, part in parts:
            yield from described(subject, where, part, is_input=is_input)

    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            subject = f"{method.upper()} {path}"
            for parameter in operation.get("parameters", ()):
                place = f"{parameter['in']} {parameter['name']}"
                yield from described(subject, place, parameter["schema"], is_input=True)
                if parameter.get("required"):
                    yield f"{subject}{_REQUIRES}{place}"
            body = operation.get("requestBody", {})
            if body.get("required"):
                yield f"{subject}{_REQUIRES}body"
            for content in body.get("content", {}).values():
                yield from described(subject, "body", content["schema"], is_input=True)
            for status, response in operation["responses"].items():
                if status.startswith("2"):
                    yield f"{subject}: answers {status}"
                    for content in response.get("content", {}).values():
                        yield from described(subject, "reply", content["schema"], is_input=False)


# What is inside these is the agent's or the engine's.
_OPAQUE = {"request", "response", "chat_request", "upstream_request", "overrides", "message"}
_OPAQUE |= {"messages", "tools", "raw"}
_JSON_TYPES = {dict: "object", list: "list", str: "string", bool: "boolean"}


def _fields(subject, value, place=""):
    """Yield the place and the type of everything in a JSON value."""
    if value is None:
        yield f"{subject}: gives {place}"
        return
    yield f"{subject}: gives {place or '.'}"
    yield f"{subject}: gives {place or '.'} as {_JSON_TYPES.get(type(value), 'number')}"
    if isinstance(value, dict) and place.rpartition(".")[2].removesuffix("[]") not in _OPAQUE:
        for name, part in value.items():
            yield from _fields(subject, part, f"{place}.{name}")
    elif isinstance(value, list):
        for part in value:
            yield from _fields(subject, part, f"{place}[]") if part is not None else ()


def _rest(session):
    """OpenAPI leaves some replies out, and the routes write their JSON without it."""
    tape, upstream = session.tape, {"url": session.engine.url}
    for route, body in {
        "GET /trajectories?metadata.env=é": None,
        "GET /trajectories/preserved": None,
        "GET /trajectories/preserved/exchanges": None,
        "GET /trajectories/retried/records": None,
        "GET /trajectories/retried/histories": None,
        "GET /trajectories/raw/histories": None,
        "GET /trajectories/unknown": None,
        "GET /exchanges/ex_every_field": None,
        "GET /records?format=verl&run=run": None,
        "GET /groups": None,
        "GET /groups/task": None,
        "GET /stats?run=run": None,
        "GET /control": None,
        "GET /upstreams": None,
        "PATCH /trajectories/raw": {"reward": 1},
        "PUT /trajectories/raw/pins": {"seed": 1},
        "POST /trajectories/raw/keys": {},
        "POST /import": traffic.CHAT_FILE,
        "POST /pause": {},
        "POST /resume": {},
        "PUT /weight-version": {"weight_version": "8"},
        "PUT /pins": {"seed": 1},
        "POST /upstreams/drain": upstream,
        "POST /upstreams": upstream,
    }.items():
        method, path = route.split()
        response = tape.request(method, f"/api/v1{path}", json=body)
        yield f"{route}: answers {response.status_code}"
        yield from _fields(route, response.json())
    for path in ("/healthz", "/readyz"):
        yield from _fields(f"GET {path}", tape.get(path).json())


_SIDE_ROUTES = """
tokenize detokenize rerank score classify pooling v1/tokenize v1/detokenize v1/rerank
v1/score v1/classify v1/pooling v1/embeddings v1/moderations v1/audio/speech v1/audio/transcriptions
v1/audio/translations v1/messages/count_tokens v1/responses/input_tokens v1/responses/compact
v1/responses/{id}/cancel"""


def _proxy(session):
    tape, chat = session.tape, session.chat
    response_id = session.call("/v1/responses", input="q").json()["id"]
    routes = [f"POST /{path}" for path in _SIDE_ROUTES.split()]
    routes += ["GET /health", "GET /version", "GET /v1/models", "GET /v1/models/policy"]
    routes += ["GET /t/name/v1/models", "GET /v1/responses/{id}", "DELETE /v1/responses/{id}"]
    for route in (*routes, "GET /v1/responses/{id}/input_items"):
        method, path = route.format(id=response_id).split()
        asked = {"input": "q"} if "responses" in path else {"messages": [user("q")]}
        body = {"model": "policy"} | asked if method == "POST" else None
        response = tape.request(method, path, json=body, headers={"authorization": "Bearer agent"})
        if response.status_code in (200, 400):  # Some are refused without --native.
            yield f"proxy: serves {route}"

    names = {"x-trajectory-run": "a", "x-trajectory-group": "b", "x-trajectory-id": "c"}
    for case, response in {
        "headers": chat("", user("q"), headers=names),
        "/r/d/g/e/t/f": chat("/r/d/g/e/t/f", user("q")),
    }.items():
        found = tape.api(f"/trajectories/{response.headers['x-trajectory-id']}")
        rule = session.exchange(response)["grouped_by"]
        yield f"proxy: {case} name {found['run']}, {found['group']}, {found['id']} by {rule}"

    for case, messages in {
        "a first turn": traffic.PRESERVED[:1],
        "a next turn": traffic.PRESERVED[:3],
        "an edited reply": [user("q"), traffic.said("w", "m"), user("r")],
        "ignored ids": [*traffic.PRESERVED[:2], user("ignored")],
    }.items():
        session.engine.takes_ids = lambda request: user("ignored") not in request["messages"]
        response = chat("/t/outcomes", *messages, reply=traffic.THOUGHT)
        note = session.exchange(response)["notes"]["preserve_history"]
        yield f"preserve-history: {case} is {note['outcome']}, reason {note['reason']}"


def _viewer(tape):
    names = {"exchange": tape.exchanges("tools")[0]["id"], "record": tape.records("tools")[0]["id"]}
    filters = "model=policy&run=run&group=task&since=2000-01-01&until=2100-01-01&min_reward=0"
    for route in (
        "/",
        f"/trajectories?{filters}&max_reward=1&finished=true&metadata.env=é",
        "/trajectories?problem=split:retry",
        "/groups?start=0",
        "/group?run=run&group=task",
        "/trajectories/tools",
        "/trajectories/tools/calls/{exchange}",
        "/trajectories/tools/records/{record}",
        "/exchanges/{exchange}",
    ):
        response = tape.get(f"/ui{route}".format(**names))
        assert response.status_code == 200, route
        yield f"viewer: serves /ui{route}"
    yield f"viewer: / leads to {tape.get('/', follow_redirects=True).url.path}"


def _results(tape):
    """The library returns objects whose classes it does not export."""
    with tokentape.Client(tape.url, admin_key=traffic.ADMIN_KEY) as client:
        _, record = client.records("retried")
        for subject, value in {
            "Client": client,
            "Client.rows(...)": client.rows("verl"),
            "Record.spans[]": record.spans[0],
            "Record.generations[]": record.generations[0],
            "Record.split_reason": record.split_reason,
            "Exchange.request_body": client.exchange("ex_every_field").request_body,
            "Trajectory.to_rows(...)": client.trajectory("raw").to_rows("exchanges"),
        }.items():
            yield from (line for line in _members(subject, value) if line.startswith(f"{subject}:"))
        yield from _fields("Record.to_json()", record.to_json())
        yield from _fields("TrajectoryGroup.to_json()", client.group("task").to_json())


_TABLES = ("records", "trl-sft", "trl-grpo", "verl", "slime", "tinker")


def _exports(session, out):
    for format in (*_TABLES, "art", "openai", "exchanges"):
        run = session.export(out / format, f"--format={format}", "--file-type=jsonl", "--run=run")
        for row in rows_of(run):
            yield from _fields(f"export {format}", row)
    for format in _TABLES:
        run = session.export(
            out / f"{format}-table", f"--format={format}", "--run=run", f"--cursor={format}"
        )
        for field in pq.read_schema(run / manifest_of(run)["shards"][0]["name"]):
            yield from _columns(f"export {format}", field.name, field.type)
    yield from (f"export: writes {path.name}" for path in run.iterdir())
    yield from _fields("export manifest", manifest_of(run))
    yield from _fields("export index", index_of(run))


def _columns(subject, place, kind):
    if pa.types.is_struct(kind):
        for field in kind:
            yield from _columns(subject, f"{place}.{field.name}", field.type)
    elif hasattr(kind, "value_type"):
        yield from _columns(subject, f"{place}[]", kind.value_type)
    else:
        yield f"{subject}: has the column {place} of {kind}"
