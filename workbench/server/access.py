"""Who a visitor is, and what they may do.

                        local server                              shared server (`--host`)
    with the token      owner: everything                         lecturer: may also change anyone's runs
    without it          guest: stock networks, own runs only      student: stock networks, own and shared runs

On a local server, `middleware.py` checks the token, and browsers are told apart by a random cookie. No link contains
that cookie, so sharing a link does not share ownership of a run. On a shared server, `class_guard.py` admits only the
browsers that have signed in, and `roster.py` knows whose they are.
"""

import hashlib
from dataclasses import dataclass

from ..privacy import is_hosted

TOKEN_VARIABLE = "LANEWORK_TOKEN"
LECTURER_VARIABLE = "LANEWORK_LECTURER_TOKEN"
VISITOR_COOKIE = "lanework_visitor"
# The middleware sets this request header to "yes" or "no", and Streamlit copies it into `st.user` under the key.
MANAGER_HEADER = "x-lanework-manager"
MANAGER_KEY = "lanework_manager"
# On a shared server, this pair does the same for the id of the browser's sign-in.
SIGN_IN_HEADER = "x-lanework-sign-in"
SIGN_IN_KEY = "lanework_sign_in"


@dataclass(frozen=True)
class Visitor:
    """One browser of a local server, in one role. On a shared server, one person, in any browser."""

    id: str
    manages_all: bool  # The owner of a local server, or the lecturer on a shared one.

    @property
    def is_owner(self) -> bool:
        """Whether the visitor may run Python and name the server's files. No one may on a shared server."""
        return self.manages_all and not is_hosted()

    @property
    def is_guest(self) -> bool:
        """Whether the visitor opened a local server without its token."""
        return not self.manages_all and not is_hosted()


LECTURER = Visitor("lecturer", manages_all=True)


def identify(cookie: str, *, manages_all: bool) -> Visitor:
    """Return the visitor whose browser has this visitor cookie.

    The id is a digest, so the files that store it cannot be used to impersonate the visitor. A guest's id has a
    prefix, because the cookie alone is no proof: browsers also send it to every other port of this machine.
    """
    visitor = Visitor(digest(cookie), manages_all)
    return Visitor(guest_id(visitor.id), manages_all) if visitor.is_guest else visitor


def guest_id(owner_id: str) -> str:
    """Return the id that the owner's browser has while it is without the token."""
    return f"guest-{owner_id}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
