"""Keeping the passwords and tokens of addresses out of all that the program says.

Every message passes through `scrub`: the log and UserError call it. A mistyped address can reach a message in any
form, or in pieces inside a library's own error. So the user's text is shown to `note_secrets` on its way in.
"""

import os
import re

_SCHEME = r"\s*(?:[A-Za-z][A-Za-z0-9+]+[:;]?[/\\]+|(?i:https?|rt[sm]ps?|ftp):)?"  # as it is typed, right or wrong
_ADDRESS = re.compile(r"(?i)\b(?:[a-z][a-z0-9+]+://|(?:https?|rt[sm]ps?|ftp):/)[^\s'\"]*[^\s'\":;,.)]")
_NAMED_SECRET = re.compile(r"(?i)((?:pass(?:word|wd)?|pwd|token)=)[^&/;\s'\"]+")  # some cameras take it in the path
_QUERY = re.compile(r"(?<=\S)\?[\w.-]+=[^\s'\"]*[^\s'\":;,.)]")
_LETTER, _BETWEEN = r"[^\W_]", r"(?:%[0-9A-Fa-f]{2}|[\W_])"
_known: dict[str, re.Pattern[str]] = {}  # by password


def is_url(text: object) -> bool:
    return isinstance(text, str) and re.match(r"[A-Za-z][A-Za-z0-9+]+://", text) is not None


def _scheme_and_rest(address: str) -> tuple[str, str]:
    scheme = re.match(_SCHEME, address)
    end = scheme.end() if scheme else 0
    return address[:end], address[end:]


def split_login(address: str) -> tuple[str, str]:
    """The user and password, and the address to connect to. One that is well formed is read by the standard.

    In any other, the password holds a / ? or # that should have been escaped, and the login ends at the last @.
    """
    scheme, rest = _scheme_and_rest(address)
    if found := re.match(r"(?:([^/?#]*)@)?((?:\[[^]]*\]|[^/?#@:]*)(?::\d+)?(?:[/?#].*)?)$", rest, re.DOTALL):
        return found[1] or "", scheme + found[2]
    login, _, bare = rest.rpartition("@")
    return login, scheme + bare


def _split_doubtful_login(address: str) -> tuple[str, str]:
    """As `split_login`, for showing: me:12/ab@host is a well-formed host and port, but more probably a login."""
    scheme, rest = _scheme_and_rest(address)
    in_file_name = re.fullmatch(r"[^@]*/[^/]*@[^/]*\.(?i:jpe?g|png|webp|mp4|zip|pt)(\?.*)?", rest)
    if re.match(r"[^/?#@]*:.*@", rest, re.DOTALL) and not in_file_name:
        login, _, bare = rest.rpartition("@")
        return login, scheme + bare
    return split_login(address)


def redact(text: str) -> str:
    """A URL without its user, password and query, any of which may be a secret. Other text is unchanged."""
    return _NAMED_SECRET.sub(r"\1", _split_doubtful_login(text)[1].partition("?")[0]) if is_url(text) else text


def note_secrets(text: str) -> None:
    """If this may be an address with a password, however mistyped, have `scrub` hide any piece of that password."""
    if not ("@" in text or "//" in text) or re.match(r"[A-Za-z]:[/\\]", text) or os.path.exists(text):
        return
    scheme, rest = _scheme_and_rest(text)
    user, colon, password = _split_doubtful_login(text)[0].partition(":")
    if not colon and re.match(r"(?i)\s*(ht|rt|ft)\w*\W", scheme):
        # A token in the user's place; or with the @ itself mistyped, whatever stands where a port would.
        no_port = re.match(r"[^/?#@:\[]*:(?!\d+(?:[/?#]|$))([^/]*)", rest)
        password = user or (no_port[1] if no_port else "")
    if password not in _known and (words := sorted(re.findall(f"{_LETTER}+", password), key=len, reverse=True)):
        word = f"(?:{'|'.join(map(re.escape, words))})"
        piece = f"{word}(?:{_BETWEEN}{{1,{len(password)}}}{word})*"
        # Only where a password would stand: a short one, such as 1, also occurs in text that must stay legible.
        after_user = rf"(?:(?<=:)[^\w\s]*|(?<=['\"]){_BETWEEN}{{0,{len(password)}}}){piece}(?!{_LETTER})"
        before_host = rf"(?<!{_LETTER}){piece}(?={_BETWEEN}{{0,{len(password)}}}@)"
        _known[password] = re.compile(f"{after_user}|{before_host}")


def scrub(text: str) -> str:
    for pattern in list(_known.values()):
        text = pattern.sub("***", text)
    text = _ADDRESS.sub(lambda found: _split_doubtful_login(found[0])[1].partition("?")[0], text)
    return _NAMED_SECRET.sub(r"\1", _QUERY.sub("", text))
