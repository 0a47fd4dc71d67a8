"""Keeping secrets out of stores, messages and reports."""

import os
import re
from collections.abc import Iterable
from functools import lru_cache

_HIDDEN = "***"
_QUOTES = "\"'"
_SECRET_NAME = re.compile(
    r"(?:(?:api|access|secret|private|account|auth|master|wandb)[-_]?key(?:[-_]?id)?"
    r"|token|secret|passw(?:or)?d|passphrase|signature|connection[-_]?string"
    r"|(?:^|[-_.])(?:key|pass|pwd|credentials?|auth|sas))$",
    re.IGNORECASE,
)
_SURELY_SECRET = re.compile(
    r"(?:(?:api|access|secret)[-_]?key|secret|passw(?:or)?d|passphrase|pwd|credentials?"
    r"|connection[-_]?string|(?:db|sql|user|admin|root|mail|smtp|ftp|ssh|proxy)[-_.]pass)$",
    re.IGNORECASE,
)
_PLAIN_QUERY = re.compile(r"""\?(?![^\s"']*(?:sig|token|key|secret|pass|auth))""", re.IGNORECASE)
_TOKEN_ID = re.compile(r"\d{1,6}")
_RANDOM_LOOKING = re.compile(r"(?=.*\d)[\w+/=.-]{20,}")
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])([\w.-]+)(["']?\s*[=:]\s*|\s+)(?=("[^"]*"|'[^']*'|[^\s,]+))"""
)
_PATTERNS = [
    (re.compile(r"(?<=://)[^\s/@?:]*:(?!\d+/)[^\s?]*@|(?<=://)[^\s/@?]{20,}@"), f"{_HIDDEN}@"),
    (re.compile(r"""(://[^\s?]*)\?[^\s"')]+"""), rf"\1?{_HIDDEN}"),
    (
        re.compile(r"\b(?:hf_[A-Za-z0-9]{16,}|(?:ghp_|github_pat_|sk-|AKIA|ASIA)[\w-]{16,})"),
        _HIDDEN,
    ),
    (re.compile(r"""(Bearer|Authorization: \w+) [^\s"']+"""), rf"\1 {_HIDDEN}"),
]
_BLANK = {"", "none", "null", "false", "true"}
_NOT_SECRET = {"PWD", "OLDPWD"}


def redact(text: str) -> str:
    """Hide URL credentials, well-known tokens and the values of secret environment variables."""
    for name, value in list(os.environ.items()):
        if len(value) >= 8 and name not in _NOT_SECRET and _SECRET_NAME.search(name):
            text = text.replace(value, _HIDDEN)
    for pattern, replacement in _PATTERNS:
        text = pattern.sub(replacement, text)
    return text


def redact_command(command: Iterable[str]) -> list[str]:
    """Also hide the values of options such as `--api-key X` and `PASSWORD=X`."""
    words, hide_next = [], False
    for word in map(str, command):
        hide = hide_next and not word.startswith("--")  # after a switch such as --no-auth
        words.append(_HIDDEN if hide else _redact_assignments(redact(word)))
        hide_next = bool(re.fullmatch(r"-[\w.-]+", word) and _SECRET_NAME.search(word))
    return words


@lru_cache(maxsize=4096)
def is_secret(name: str, value: str) -> bool:
    """For a setting that is lost if it is hidden."""
    return is_secret_by_name(name, value) or redact(value) != value or holds_secret(value)


def holds_secret(text: str) -> bool:
    """For text that is lost if it is hidden: a setting's value, or a file of settings."""
    for match in _secret_assignments(text):
        name, joiner, value = match[1], match[2], re.split(r"[;&}]", match[3])[0]
        in_a_vocabulary = joiner[0] in _QUOTES and _TOKEN_ID.fullmatch(value)
        if not in_a_vocabulary and is_secret_by_name(name, value.strip(_QUOTES)):
            return True
    text = _PLAIN_QUERY.sub(" ", text)
    return redact(text) != text


def is_secret_by_name(name: str, value: str) -> bool:
    """A `pad_token`, a `sort_key` or a `low_pass` is no secret."""
    if value.lower() in _BLANK or not _SECRET_NAME.search(name):
        return False
    is_login = name.lower().endswith("auth") and ":" in value
    return is_login or bool(_SURELY_SECRET.search(name) or _RANDOM_LOOKING.fullmatch(value))


def _redact_assignments(word: str) -> str:
    if (whole := re.match(r"([\w.-]+)=.", word)) and _SECRET_NAME.search(whole[1]):
        return f"{whole[1]}={_HIDDEN}"  # commas and spaces may be part of it
    # One word may be a whole shell command or a piece of JSON.
    for match in reversed(_secret_assignments(word)):
        word = word[: match.start(3)] + _HIDDEN + word[match.end(3) :]
    return word


def _secret_assignments(text: str) -> list[re.Match[str]]:
    return [
        match
        for match in _ASSIGNMENT.finditer(text)
        if _SECRET_NAME.search(match[1]) and (match[2].strip() or match[1].startswith("-"))
    ]
