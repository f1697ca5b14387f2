"""Proving a secret without sending it. v1/common.proto describes the exchange."""

import hmac

CHALLENGE_KEY = "hcomm-challenge"
SCOPE_KEY = "hcomm-scope"
PROOF_KEY = "hcomm-proof"
SECRET_BYTES = 32


def sign(secret: bytes, message: bytes) -> bytes:
    return hmac.digest(secret, message, "sha256")


def proof(secret: bytes, challenge: str, purpose: str, scope: str) -> str:
    """The answer to `challenge`. It shows knowledge of `secret`, and is valid only for this purpose and scope."""
    return challenge + "." + sign(secret, f"{challenge}\n{purpose}\n{scope}".encode()).hex()


def secret_from_token(token: str) -> bytes:
    """A communicator's secret where no root info carries one. Without a token it is empty, and only loopback is
    allowed.
    """
    return sign(token.encode(), b"communicator") if token else b""


def mask(secret: bytes, key: bytes, nonce: bytes) -> bytes:
    """Encrypts a secret for its way between a client and its daemon. Masking it again gives the secret back."""
    return bytes(a ^ b for a, b in zip(secret, sign(key, b"mask" + nonce), strict=False))
