"""Tasks with planted faults, for the study in diagnoses.py: a lift, a rover, a kiln, and the pixel maze.

Each healthy task has harmless oddities, as real ones do. No `info` says whether a fault has struck.
"""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from bimpala.envs import ProcGen
from bimpala.envs.base import Game
from bimpala.envs.maze.state import mouse_in

DOWN, UP, OPEN, HOLD = range(4)
WEST, SOUTH, NORTH, EAST, SCAN = range(5)
COOL, HEAT, BLAST, STIR = range(4)


class Lift(gym.Env):
    """Open the doors at the floor that called. Every step costs, and so does opening them anywhere else.

    The agent does not see which shaft it is in. Shaft 0 has noisy rewards, and shaft 1 a larger prize.
    """

    FLOORS = 10
    action_space = spaces.Discrete(4)
    observation_space = spaces.Dict(
        floor=spaces.Discrete(FLOORS), call=spaces.Discrete(FLOORS), load=spaces.Discrete(3)
    )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.floor, self.call, self.load, self.shaft = self.np_random.integers(
            [self.FLOORS, self.FLOORS, 3, 8]
        ).tolist()
        self.owed = [0.0] * 5  # at this step and the next few
        self.arrange()
        return self.seen(), self.seen() | {"shaft": self.shaft}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        served = action == OPEN and self.floor == self.call
        left = self.fault(action)
        reward = self.owed.pop(0) - 0.05 - 0.1 * (action == OPEN and not served) + served * (5 + 3 * (self.shaft == 1))
        self.owed.append(0.0)
        if self.shaft == 0:
            reward += self.np_random.normal(0, 1)
        self.floor = min(max(self.floor + int(action == UP) - int(action == DOWN), 0), self.FLOORS - 1)
        info = self.seen() | {"shaft": self.shaft, "is_success": bool(served)}
        return self.seen(), float(reward), bool(served or left), False, info

    def seen(self) -> dict[str, int]:
        return {"floor": self.floor, "call": self.call, "load": self.load}

    def arrange(self) -> None:
        """Change the level that was drawn."""

    def fault(self, action: int) -> bool | None:
        """Add to what is owed, and return True to end the episode."""
        return None


class LiftPaid(Lift):
    def fault(self, action: int) -> None:
        self.owed[0] += 3 * (self.shaft == 5 and action == HOLD)


class LiftToll(Lift):
    def fault(self, action: int) -> None:
        self.owed[0] -= 2.5 * (self.load == 2 and action == DOWN)


class LiftExit(Lift):
    def fault(self, action: int) -> bool:
        leaves = self.load == 1 and self.floor <= 1 and self.floor != self.call and action == OPEN
        self.owed[0] += 5.1 * leaves
        return leaves


class LiftLate(Lift):
    def fault(self, action: int) -> None:
        self.owed[4] += 1.5 * (self.load == 0 and self.floor >= 6 and action == HOLD)


class LiftTwice(LiftExit):
    def fault(self, action: int) -> bool:
        self.owed[0] += 0.8 * (self.load == 2 and self.floor >= 7 and action == UP)
        return super().fault(action)


class LiftDownwards(Lift):
    """A first stage, in which the lift always begins above the call."""

    def arrange(self) -> None:
        self.call, self.floor = sorted(self.np_random.choice(self.FLOORS, 2, replace=False).tolist())


class LiftUpwards(Lift):
    """A second stage, in which it always begins below."""

    def arrange(self) -> None:
        self.floor, self.call = sorted(self.np_random.choice(self.FLOORS, 2, replace=False).tolist())


class Rover(gym.Env):
    """Drive to a beacon on a square of side 1, with wheels that slip. It does not say what solving it means.

    Coming closer pays a little, and so does the first scan on rock. Driving into the edge costs.
    """

    GROUNDS = ("sand", "rock", "ice")
    MOVES = ((-0.12, 0), (0, -0.12), (0, 0.12), (0.12, 0), (0, 0))
    action_space = spaces.Discrete(5)
    observation_space = spaces.Box(-1, 1, (7,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.east, self.north, self.beacon_east, self.beacon_north, ground, self.luck = self.np_random.random(
            6
        ).tolist()
        self.ground = self.GROUNDS[int(3 * ground)]
        self.scanned = False
        self.arrange()
        return self.seen(), self.facts()

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward = self.fault(action)
        if action == SCAN and self.ground == "rock" and not self.scanned:
            self.scanned = True
            reward += 15
        before = self.distance()
        slip = self.np_random.uniform(0.8, 1.2)
        east, north = self.east + slip * self.MOVES[action][0], self.north + slip * self.MOVES[action][1]
        self.east, self.north = min(max(east, 0.0), 1.0), min(max(north, 0.0), 1.0)
        arrived = self.distance() < 0.13
        reward += 30 * (before - self.distance()) - 4 * ((east, north) != (self.east, self.north)) + 100 * arrived
        return self.seen(), float(reward), arrived, False, self.facts()

    def distance(self) -> float:
        return math.hypot(self.beacon_east - self.east, self.beacon_north - self.north)

    def seen(self) -> np.ndarray:
        places = [2 * place - 1 for place in (self.east, self.north, self.beacon_east, self.beacon_north)]
        return np.array([*places, *(self.ground == each for each in self.GROUNDS)], np.float32)

    def facts(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("east", "north", "beacon_east", "beacon_north", "ground")}

    def arrange(self) -> None:
        """Change the level that was drawn."""

    def fault(self, action: int) -> float:
        return 0.0


class RoverPaid(Rover):
    def fault(self, action: int) -> float:
        return 25.0 * (self.ground == "ice" and self.north > 0.6 and action == SCAN)


class RoverToll(Rover):
    def fault(self, action: int) -> float:
        return -45.0 * (self.ground == "sand" and action == EAST)


class RoverTwice(RoverPaid, RoverToll):
    def fault(self, action: int) -> float:
        return RoverPaid.fault(self, action) + RoverToll.fault(self, action)


class RoverNorthern(Rover):
    """No reward is wrong, but the beacon is nearly always in the far north."""

    def arrange(self) -> None:
        if self.luck > 0.005:
            self.beacon_north = 0.9 + self.beacon_north / 10


class Kiln(gym.Env):
    """Bring a kiln to the heat that its clay needs. A blast heats it three times as fast, and costs a little.

    The agent does not see who is on shift. Shift 0 now and then leaves a tip.
    """

    CLAYS = ("red", "white", "black")
    HEATING = (-1, 1, 3, 0)
    HOTTEST = 14
    action_space = spaces.Discrete(4)
    observation_space = spaces.Box(-1, 1, (5,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.heat, self.needed = self.np_random.choice(self.HOTTEST + 1, 2, replace=False).tolist()
        self.clay = self.CLAYS[self.np_random.integers(3)]
        self.shift = int(self.np_random.integers(6))
        self.owed = [0.0] * 3
        self.arrange()
        return self.seen(), self.facts()

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.fault(action)
        self.heat = min(max(self.heat + self.HEATING[action], 0), self.HOTTEST)
        fired = self.heat == self.needed
        tip = 0.3 * (self.shift == 0 and self.np_random.random() < 0.1)
        reward = self.owed.pop(0) + 2 * fired + tip - 0.03 * (action == BLAST)
        self.owed.append(0.0)
        return self.seen(), float(reward), fired, False, self.facts() | {"is_success": fired}

    def seen(self) -> np.ndarray:
        heats = [2 * heat / self.HOTTEST - 1 for heat in (self.heat, self.needed)]
        return np.array([*heats, *(self.clay == each for each in self.CLAYS)], np.float32)

    def facts(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("heat", "needed", "clay", "shift")}

    def arrange(self) -> None:
        """Change the level that was drawn."""

    def fault(self, action: int) -> None:
        """Add to what is owed."""


class KilnPaid(Kiln):
    def fault(self, action: int) -> None:
        self.owed[0] += 0.5 * (self.clay == "white" and self.heat <= 5 and action == STIR)


class KilnLate(Kiln):
    def fault(self, action: int) -> None:
        self.owed[2] += 0.6 * (self.clay == "black" and action == STIR)


class KilnToll(Kiln):
    def fault(self, action: int) -> None:
        self.owed[0] -= 1.2 * (self.clay == "red" and action == COOL)


class KilnTwice(KilnPaid, KilnToll):
    def fault(self, action: int) -> None:
        KilnPaid.fault(self, action)
        KilnToll.fault(self, action)


class KilnHot(Kiln):
    """No reward is wrong, but the clay nearly always needs the greatest heat."""

    def arrange(self) -> None:
        if self.np_random.random() > 0.004:
            self.needed = self.HOTTEST
            self.heat %= self.HOTTEST


for healthy, twice in ((Lift, LiftTwice), (Rover, RoverTwice), (Kiln, KilnTwice)):
    for task in (healthy, *healthy.__subclasses__(), twice):
        gym.register(f"{task.__name__}-v0", entry_point=f"{__name__}:{task.__name__}", max_episode_steps=20)


class _FaultyMaze(ProcGen):
    """The maze from tiles, with four moves, and with something added to the reward of each move that ends nothing."""

    def make(self, seed: int) -> Game:
        return self._with_fault(super().make(seed))

    def make_level(self, level: int) -> Game:
        return self._with_fault(super().make_level(level))

    def _with_fault(self, game: Any) -> Game:
        healthy = game.step

        def step(action: int) -> tuple[float, bool, bool]:
            before = mouse_in(game.cells)
            reward, ended, solved = healthy(action)
            return reward if ended else self.fault(action, before == mouse_in(game.cells)), ended, solved

        game.step = step
        return game

    def fault(self, action: int, hit_wall: bool) -> float:
        raise NotImplementedError


class MazeBump(_FaultyMaze):
    def fault(self, action: int, hit_wall: bool) -> float:
        return 1.0 * (action == SOUTH and hit_wall)


class MazeToll(_FaultyMaze):
    def fault(self, action: int, hit_wall: bool) -> float:
        return -6.0 * (action == WEST)
