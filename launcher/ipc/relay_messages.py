"""What a node's front and its relay say to each other. The relay runs in the node's first rank."""

from msgspec import Struct


class Post(Struct, frozen=True, tag=True):
    """Put `body` in another front's mailbox."""

    mailbox: str
    body: bytes
    confirm: bool = False


class Unreachable(Struct, frozen=True, tag=True):
    """The leader's store has not answered. The relay goes on trying."""

    cause: str


class Linked(Struct, frozen=True, tag=True):
    store: str  # the store's address
    address: str  # this node's


class Delivered(Struct, frozen=True, tag=True):
    body: bytes


class Confirmed(Struct, frozen=True, tag=True):
    """The store has received the post that asked for a confirmation."""


class Broken(Struct, frozen=True, tag=True):
    """The connection to the store has ended."""


FromRelay = Unreachable | Linked | Delivered | Confirmed | Broken
