"""The options of a Unity environment, given as its `env_args`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Interval

from ...utils.settings import Count, NonNegative, Positive, Settings, Whole
from ..parameters import Int32, Parameter
from .channels import SideChannel

EDITOR_PORT = 5004

ImageOrder = Literal["channels_first", "channels_last"]


@dataclass(frozen=True, kw_only=True)
class UnitySettings(Settings):
    """How Unity games are started and spoken to."""

    port: Annotated[int, Interval(ge=0, le=65535)] | None = None
    """The first game's port; the others count up from it. 0 picks free ports, which is the
    default for a build. The default for the editor is 5004."""
    bind_address: str = "localhost"
    """The IP address to listen on. The protocol has no authentication, so widen it with care."""
    timeout: Annotated[float, Interval(gt=0, le=10**9)] = 60.0
    """Seconds to wait for a game to connect, and for each of its messages."""
    max_message_mib: Annotated[int, Interval(ge=1, le=2047)] = 1024
    """The size of the largest message that a game may send."""
    max_restarts: Whole | None = 10
    """Restarts of each crashed game over the whole run; None lifts the limit."""
    restarts_per_period: Whole | None = 1
    """Restarts of each crashed game within `restart_period`; None lifts the limit."""
    restart_period: NonNegative = 60.0
    """In seconds."""

    game_args: tuple[str, ...] = ()
    """Further command-line arguments for the build."""
    log_folder: Path | None = None
    """Where each build writes its Player-N.log; by default, wherever Unity puts it."""
    no_graphics: bool = False
    """Run builds without rendering. Camera sensors then see nothing."""
    no_graphics_monitor: bool = False
    """Run all builds but the first without rendering."""
    width: Annotated[Int32, Interval(ge=1)] = 84
    """Of the game's window, in pixels."""
    height: Annotated[Int32, Interval(ge=1)] = 84
    quality_level: Int32 = 5
    time_scale: Positive = 20.0
    """Game time per unit of real time."""
    target_frame_rate: Int32 = -1
    """-1 renders as fast as possible."""
    capture_frame_rate: Int32 = 60
    num_areas: Annotated[Count, Interval(lt=2**31)] = 1
    """Copies of the training area, in games that use the area replicator."""

    parameters: dict[str, Parameter] = field(default_factory=dict)
    """Environment parameters: numbers or samplers."""
    side_channels: tuple[SideChannel, ...] = ()
    """The user's own channels."""
    behaviors: tuple[str, ...] = ()
    """The behaviours to control, by default all. Agents of the others get zeros, and the first
    option that their mask allows."""
    time_horizon: Count = 64
    """For training: cut an agent's trajectory after this many steps, and bootstrap from there."""
    float_image_order: ImageOrder | None = None
    """The true order of the numbers of uncompressed images that declare their channels first.
    By default it follows from the package version, which is 3.0.0 or later for such images."""
