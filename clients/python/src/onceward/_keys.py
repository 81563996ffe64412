"""New keys, and the digest that every language derives alike."""

import hashlib
import uuid


def new_key() -> str:
    """A random key. Make it once for each intent, and send the same one with every retry."""
    return str(uuid.uuid4())


def digest(*parts: bytes) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(len(part).to_bytes(4, "big"))
        hashed.update(part)
    return hashed.hexdigest()
