"""Who belongs to the class of a shared server: its tokens, its students, and the browsers that are signed in.

    the class's token ──▶ a newcomer, who gives a name ──▶ a student, with a token of their own
    the lecturer's token ──▶ the lecturer

A browser exchanges a token for a random cookie, and the server records which token that was. So replacing a token
signs out the browsers that used it, and signing out makes the cookie worthless. Everything is saved in `access/`.
"""

import logging
import os
import secrets
import threading
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from lanework.engine.errors import InputError, RunError
from lanework.engine.runs import folders

from . import student_names
from .access import LECTURER, LECTURER_VARIABLE, TOKEN_VARIABLE, Visitor, digest
from .private_files import is_private, write_private

MAX_STUDENTS = 1000
_MAX_SIGN_INS_PER_TOKEN = 1000
_logger = logging.getLogger(__name__)
_creation_lock = threading.Lock()


def _new_token() -> str:
    return secrets.token_hex(16)


class Student(BaseModel, frozen=True):
    id: str = Field(default_factory=lambda: f"student-{secrets.token_hex(8)}")  # Of the student's Visitor.
    name: str
    token: str = Field(default_factory=_new_token, repr=False)  # In the student's private link.
    joined_at: datetime = Field(default_factory=lambda: datetime.now(UTC))


class _SavedTokens(BaseModel, frozen=True):
    class_token: str = Field(default_factory=_new_token)
    lecturer_token: str = Field(default_factory=_new_token)
    class_id: str = Field(default_factory=_new_token)


class Roster:
    """The tokens, students and sign-ins of one data folder. It is safe to use from many threads.

    A sign-in's id is the digest of its cookie. A method raises RunError if it cannot save its change.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._folder = folders.home() / "access"
        self._tokens = self._load_tokens()
        self._students = {student.id: student for student in self._load_students()}  # In the order that they joined.
        sign_in_files = sorted(self._folder.glob("sign-ins/*.txt"), key=lambda path: path.stat().st_mtime)
        self._token_digests = {path.stem: path.read_text("ascii", "replace") for path in sign_in_files}  # By sign-in.
        self._members: dict[str, Visitor | None] = {}  # By the digest of a valid token. The class's token has None.
        if self.class_token == self.lecturer_token:
            raise InputError(f"{LECTURER_VARIABLE} must differ from {TOKEN_VARIABLE}.")
        self._index_tokens()

    @property
    def class_token(self) -> str:
        return os.environ.get(TOKEN_VARIABLE) or self._tokens.class_token

    @property
    def lecturer_token(self) -> str:
        return os.environ.get(LECTURER_VARIABLE) or self._tokens.lecturer_token

    @property
    def cookie_name(self) -> str:
        """A name unique to this class, so that two servers on one machine do not overwrite each other's cookie."""
        return f"lanework_class_{digest(self._tokens.class_id + os.environ.get(TOKEN_VARIABLE, ''))[:8]}"

    def students(self) -> list[Student]:
        """Return the students in the order that they joined."""
        with self._lock:
            return list(self._students.values())

    def student(self, visitor_id: str) -> Student | None:
        return self._students.get(visitor_id)

    def name_of(self, visitor_id: str) -> str:
        """Return a student's name or "Lecturer". It is empty for anyone else, such as a local server's owner."""
        if student := self.student(visitor_id):
            return student.name
        return student_names.LECTURER_NAME if visitor_id == LECTURER.id else ""

    def is_valid(self, token: str) -> bool:
        return digest(token) in self._members

    def is_signed_in(self, sign_in_id: str) -> bool:
        return self._token_digests.get(sign_in_id) in self._members

    def visitor_of(self, sign_in_id: str) -> Visitor | None:
        """Return the student or lecturer who is signed in. It is None for a newcomer, and after signing out."""
        return self._members.get(self._token_digests.get(sign_in_id, ""))

    def is_signed_in_with(self, sign_in_id: str, token: str) -> bool:
        return self._token_digests.get(sign_in_id) == digest(token)

    def sign_in(self, token: str) -> str:
        """Return the cookie for a browser that has given a valid token."""
        cookie = secrets.token_urlsafe(24)
        with self._lock:
            self._save_sign_in(digest(cookie), token)
            for oldest in self._sign_ins_with(token)[:-_MAX_SIGN_INS_PER_TOKEN]:
                self.sign_out(oldest)
        return cookie

    def sign_out(self, sign_in_id: str) -> None:
        with self._lock:
            if self._token_digests.pop(sign_in_id, None):
                self._sign_in_path(sign_in_id).unlink(missing_ok=True)

    def join(self, sign_in_id: str, name: str) -> None:
        """Make a newcomer a student, or raise InputError if the name will not do."""
        with self._lock:
            if not self.is_signed_in_with(sign_in_id, self.class_token):
                return  # Another of the browser's tabs has just joined, or the class's link has been replaced.
            if len(self._students) >= MAX_STUDENTS:
                raise InputError(f"The class is full: it has {MAX_STUDENTS:,} students.")
            student = Student(name=student_names.checked(name, [other.name for other in self.students()]))
            self._save_student(student)
            self._save_sign_in(sign_in_id, student.token)

    def rename(self, student_id: str, name: str) -> None:
        with self._lock:
            taken = [other.name for other in self.students() if other.id != student_id]
            name = student_names.checked(name, taken)
            self._save_student(self._students[student_id].model_copy(update={"name": name}))

    def replace_student_token(self, student_id: str) -> None:
        """Give a student a new private link, and sign out their browsers. Their work stays."""
        with self._lock:
            old = self._students[student_id]
            self._save_student(old.model_copy(update={"token": _new_token()}))
            self._sign_out_all(old.token)

    def replace_class_token(self) -> None:
        """Make a new link for the class. The students who have joined stay signed in."""
        self._replace_saved_token("class_token", TOKEN_VARIABLE)

    def replace_lecturer_token(self, kept_sign_in_id: str | None = None) -> None:
        """Make a new link for the lecturer, and sign out all their browsers but one."""
        with self._lock:
            self._replace_saved_token("lecturer_token", LECTURER_VARIABLE)
            if kept_sign_in_id:
                self._save_sign_in(kept_sign_in_id, self.lecturer_token)

    def replace_all_tokens(self) -> None:
        """Replace every link, and sign everyone out."""
        for variable in (TOKEN_VARIABLE, LECTURER_VARIABLE):
            _check_not_set(variable)
        self.replace_class_token()
        self.replace_lecturer_token()
        for student in self.students():
            self.replace_student_token(student.id)

    def _replace_saved_token(self, field: str, variable: str) -> None:
        _check_not_set(variable)
        with self._lock:
            old_token = getattr(self._tokens, field)
            tokens = self._tokens.model_copy(update={field: _new_token()})
            _write(self._folder / "class.json", tokens.model_dump_json())
            self._tokens = tokens
            self._index_tokens()
            self._sign_out_all(old_token)

    def _index_tokens(self) -> None:
        members: dict[str, Visitor | None] = {digest(self.class_token): None, digest(self.lecturer_token): LECTURER}
        for student in self.students():
            members[digest(student.token)] = Visitor(student.id, manages_all=False)
        self._members = members

    def _sign_ins_with(self, token: str) -> list[str]:
        token_digest = digest(token)
        return [sign_in_id for sign_in_id, used in self._token_digests.items() if used == token_digest]

    def _sign_out_all(self, token: str) -> None:
        for sign_in_id in self._sign_ins_with(token):
            self.sign_out(sign_in_id)

    def _sign_in_path(self, sign_in_id: str) -> Path:
        return self._folder / "sign-ins" / f"{sign_in_id}.txt"

    def _save_sign_in(self, sign_in_id: str, token: str) -> None:
        _write(self._sign_in_path(sign_in_id), digest(token))
        self._token_digests[sign_in_id] = digest(token)

    def _save_student(self, student: Student) -> None:
        _write(self._folder / "students" / f"{student.id}.json", student.model_dump_json())
        self._students[student.id] = student
        self._index_tokens()

    def _load_tokens(self) -> _SavedTokens:
        """Return the saved tokens. They are made on first use, and again if other accounts could have read them."""
        path = self._folder / "class.json"
        with suppress(FileNotFoundError, ValidationError):
            if is_private(path):
                return _SavedTokens.model_validate_json(path.read_bytes())
        tokens = _SavedTokens()
        _write(path, tokens.model_dump_json())
        return tokens

    def _load_students(self) -> list[Student]:
        students = []
        for path in self._folder.glob("students/*.json"):
            try:
                students.append(Student.model_validate_json(path.read_bytes()))
            except (OSError, ValidationError):
                _logger.warning("%s cannot be read, so that student is left out of the class.", path)
        return sorted(students, key=lambda student: student.joined_at)


def roster() -> Roster:
    """Return the one Roster of the current data folder."""
    with _creation_lock:
        return _roster_of(folders.home())


@cache
def _roster_of(home: Path) -> Roster:
    return Roster()


def _check_not_set(variable: str) -> None:
    if os.environ.get(variable):
        raise InputError(f"{variable} chooses a link's token, so Lanework cannot replace it. Change or unset that.")


def _write(path: Path, text: str) -> None:
    try:
        folders.make_folder(path.parent)
        write_private(path, text)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}.") from error
