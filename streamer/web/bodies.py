"""JSON in and out of the endpoints."""

from typing import Annotated, TypeVar

import msgspec
from fastapi import Depends, HTTPException, Request, Response

Form = TypeVar("Form")


async def _read_body(request: Request) -> bytes:
    return await request.body()


Body = Annotated[bytes, Depends(_read_body)]


def parse(body: bytes, form: type[Form], strict: bool = True) -> Form:
    """The body as this form. Unless `strict`, a number may come as text."""
    try:
        return msgspec.json.decode(body or b"{}", type=form, strict=strict)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise HTTPException(422, f"the body is wrong: {error}") from None


def answer(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def refusal(cause: str, status: int) -> Response:
    return answer({"detail": cause}, status)
