"""Has Linux hold each system call that could change a file until this process lets it proceed. See seccomp_unotify(2).

That reaches native code and child programs, and needs no privileges. It is a safeguard, not a sandbox: it does not
stand up to a program that tries to get past it.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import platform
import select
import struct
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal, NamedTuple

Action = Literal["open", "truncate", "create", "remove", "rename", "link", "attributes"]


class Signature(NamedTuple):
    action: Action
    # The call's number on each of `_MACHINES`, or None where it does not exist.
    numbers: tuple[int | None, int | None]
    # For each file that it names, the places of two arguments: a descriptor to start from, and a path.
    files: tuple[tuple[int | None, int | None], ...]
    flags: int | None = None


# For each machine, its AUDIT_ARCH and the number of `seccomp` itself.
_MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}
_PATH, _AT, _DESCRIPTOR = ((None, 0),), ((0, 1),), ((0, None),)
_SIGNATURES = {
    "open": Signature("open", (2, None), _PATH, flags=1),
    "openat": Signature("open", (257, 56), _AT, flags=2),
    "creat": Signature("truncate", (85, None), _PATH),
    "truncate": Signature("truncate", (76, 45), _PATH),
    "mkdir": Signature("create", (83, None), _PATH),
    "mkdirat": Signature("create", (258, 34), _AT),
    "mknod": Signature("create", (133, None), _PATH),
    "mknodat": Signature("create", (259, 33), _AT),
    "symlink": Signature("create", (88, None), ((None, 1),)),
    "symlinkat": Signature("create", (266, 36), ((1, 2),)),
    "rmdir": Signature("remove", (84, None), _PATH),
    "unlink": Signature("remove", (87, None), _PATH),
    "unlinkat": Signature("remove", (263, 35), _AT),
    "rename": Signature("rename", (82, None), ((None, 0), (None, 1))),
    "renameat": Signature("rename", (264, 38), ((0, 1), (2, 3))),
    "renameat2": Signature("rename", (316, 276), ((0, 1), (2, 3)), flags=4),
    "link": Signature("link", (86, None), ((None, 0), (None, 1))),
    "linkat": Signature("link", (265, 37), ((0, 1), (2, 3))),
    "chmod": Signature("attributes", (90, None), _PATH),
    "fchmod": Signature("attributes", (91, 52), _DESCRIPTOR),
    "fchmodat": Signature("attributes", (268, 53), _AT),
    "fchmodat2": Signature("attributes", (452, 452), _AT),
    "chown": Signature("attributes", (92, None), _PATH),
    "lchown": Signature("attributes", (94, None), _PATH),
    "fchown": Signature("attributes", (93, 55), _DESCRIPTOR),
    "fchownat": Signature("attributes", (260, 54), _AT),
    "utime": Signature("attributes", (132, None), _PATH),
    "utimes": Signature("attributes", (235, None), _PATH),
    "futimesat": Signature("attributes", (261, None), _AT),
    "utimensat": Signature("attributes", (280, 88), _AT),
}
# openat2 and io_uring_setup would open files unseen. Programs do without them, as they must on older kernels.
_WITHHELD = (437, 425)
_MAY_WRITE = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

# From linux/filter.h, linux/seccomp.h, linux/prctl.h and linux/fcntl.h.
_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER_OFFSET, _ARCH_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16
_ALLOW, _NOTIFY, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_SET_MODE_FILTER, _NEW_LISTENER, _WAIT_KILLABLE, _CONTINUE = 1, 1 << 3, 1 << 5, 1
_RECEIVE, _SEND, _IS_VALID = 0xC0502100, 0xC0182101, 0x80082102
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_PR_SET_NO_NEW_PRIVS, _AT_FDCWD, _PATH_MAX = 38, -100, 4096


@dataclass(frozen=True)
class SystemCall:
    """A call that a thread waits in."""

    id: int
    thread: int
    number: int
    signature: Signature
    arguments: tuple[int, ...]

    @property
    def flags(self) -> int:
        return 0 if self.signature.flags is None else self.arguments[self.signature.flags]

    def paths(self) -> list[str]:
        """The absolute paths that it names. Links in them are not yet followed."""
        paths = []
        for start, at in self.signature.files:
            path = self._text(self.arguments[at]) if at is not None and self.arguments[at] else ""
            if not path.startswith("/"):
                descriptor = _AT_FDCWD if start is None else ctypes.c_int(self.arguments[start]).value
                folder = "cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}"
                path = os.path.join(f"/proc/{self.thread}/{folder}", path)
            for alias, meaning in (("/proc/self/", ""), ("/proc/thread-self/", ""), ("/dev/fd/", "fd/")):
                if path.startswith(alias):
                    path = f"/proc/{self.thread}/{meaning}{path.removeprefix(alias)}"
            paths.append(path.rstrip("/") or "/")
        return paths

    def _text(self, address: int) -> str:
        with open(f"/proc/{self.thread}/mem", "rb", buffering=0) as memory:
            return os.fsdecode(os.pread(memory.fileno(), _PATH_MAX, address).partition(b"\0")[0])


class Listener:
    """Runs `action` in a new thread, and receives the calls of that thread and of all processes that it starts."""

    def __init__(self, action: Callable[[], object]) -> None:
        if sys.platform != "linux" or platform.machine() not in _MACHINES:
            raise OSError(errno.ENOSYS, f"this is {platform.system()} on {platform.machine()}")
        column = list(_MACHINES).index(platform.machine())
        self._signatures = {
            number: each for each in _SIGNATURES.values() if (number := each.numbers[column]) is not None
        }
        installed: Future[int] = Future()

        def run() -> None:
            try:
                installed.set_result(_install_filter(self._signatures))
            except OSError as error:
                installed.set_exception(error)
            else:
                action()

        threading.Thread(target=run, daemon=True).start()
        self._descriptor = installed.result()

    def fileno(self) -> int:
        return self._descriptor

    def receive(self) -> SystemCall | None:
        """The next call, or None if a signal has ended it meanwhile."""
        buffer = bytearray(_NOTIFICATION.size)
        if not self._control(_RECEIVE, buffer):
            return None
        identity, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer)
        return SystemCall(identity, thread, number, self._signatures[number], tuple(arguments))

    def is_waiting(self, call: SystemCall) -> bool:
        return self._control(_IS_VALID, bytearray(struct.pack("Q", call.id)))

    def answer(self, call: SystemCall, *, pretend: bool = False) -> None:
        """Let the call proceed. With `pretend`, it returns success and does nothing."""
        self._control(_SEND, bytearray(_RESPONSE.pack(call.id, 0, 0, 0 if pretend else _CONTINUE)))

    def _control(self, request: int, buffer: bytearray) -> bool:
        try:
            fcntl.ioctl(self._descriptor, request, buffer)
        except (FileNotFoundError, InterruptedError):
            return False
        return True


def why_unavailable() -> str | None:
    """Try one call from end to end. Returns None if that works."""
    has_ended = threading.Event()

    def open_for_writing() -> None:
        with contextlib.suppress(OSError):
            os.close(os.open(os.devnull, os.O_WRONLY))
        has_ended.set()

    try:
        listener = Listener(open_for_writing)
    except OSError as error:
        return error.strerror
    try:
        while not has_ended.is_set():
            if select.select([listener], [], [], 0.05)[0] and (call := listener.receive()):
                call.paths()
                listener.answer(call)
                return None
        return "no call was reported"
    except OSError as error:
        return error.strerror
    finally:
        os.close(listener.fileno())


def _install_filter(signatures: dict[int, Signature]) -> int:
    """Filter the calling thread alone, and return the descriptor on which its calls arrive."""
    architecture, seccomp = _MACHINES[platform.machine()]
    instructions = _program(architecture, signatures)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(*map(ctypes.c_ulong, (_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
    # Linux has `_WAIT_KILLABLE` since 5.19. It keeps signals from interrupting a call while its file is copied.
    for flags in (_NEW_LISTENER | _WAIT_KILLABLE, _NEW_LISTENER):
        if (descriptor := libc.syscall(*map(ctypes.c_long, (seccomp, _SET_MODE_FILTER, flags)), program)) >= 0:
            return descriptor
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _program(architecture: int, signatures: dict[int, Signature]) -> list[tuple[int, int, int, int]]:
    """The filter in classic BPF. An instruction is its code, how many to skip if true and if false, and a constant."""
    allow, notify, fail = ((_RETURN, 0, 0, verdict) for verdict in (_ALLOW, _NOTIFY, _FAIL | errno.ENOSYS))
    cases = {number: [fail] for number in _WITHHELD}
    for number, signature in signatures.items():
        cases[number] = [notify]
        if signature.action == "open" and signature.flags is not None:
            load_flags = (_LOAD, 0, 0, _ARGUMENTS_OFFSET + 8 * signature.flags)
            cases[number] = [load_flags, (_JUMP_IF_ANY_BIT, 0, 1, _MAY_WRITE), notify, allow]
    program = [(_LOAD, 0, 0, _ARCH_OFFSET), (_JUMP_IF_EQUAL, 1, 0, architecture), fail, (_LOAD, 0, 0, _NUMBER_OFFSET)]
    for number, body in cases.items():
        program += [(_JUMP_IF_EQUAL, 0, len(body), number), *body]
    return [*program, allow]
