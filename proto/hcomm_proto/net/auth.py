"""Proving a secret without sending it. v1/common.proto describes the exchange."""

import hmac

CHALLENGE_KEY = "hcomm-challenge"
SCOPE_KEY = "hcomm-scope"
PROOF_KEY = "hcomm-proof"
SECRET_BYTES = 32


def sign(secret: bytes, message: bytes) -> bytes:
    return hmac.digest(secret, message, "sha256")


def proof(secret: bytes, challenge: str, purpose: str, scope: str) -> str:
    return challenge + "." + sign(secret, f"{challenge}\n{purpose}\n{scope}".encode()).hex()


def secret_from_token(token: str) -> bytes:
    """A communicator's secret where no root info carries one. Empty without a token, which confines it to loopback."""
    return sign(token.encode(), b"communicator") if token else b""


def mask(secret: bytes, key: bytes, nonce: bytes) -> bytes:
    """Hides a secret between a client and its daemon. Its own inverse."""
    return bytes(a ^ b for a, b in zip(secret, sign(key, b"mask" + nonce), strict=False))
