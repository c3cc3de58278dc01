"""The ways in which an exchange with a game ends early."""

from ...utils.errors import MatineeError


class GameQuit(MatineeError):
    """The game ended the run in good order: it quit, or Stop was pressed in the editor."""


class GameFailed(MatineeError):
    """The game never connected, hung, or crashed more often than the restart limits allow."""


class BadMessage(GameFailed):
    """The game sent something that breaks the protocol or that nothing can be learnt from."""


class WaitInterrupted(MatineeError):
    """`should_stop` became true during a wait. The games are unharmed."""
