import numpy as np

from bimpala.envs.maze import Maze
from bimpala.envs.policy_map import PolicyMap
from bimpala.viz.mazes import plot_policy


def test_arrows_point_along_their_moves_and_values_lie_on_their_cells():
    maze = Maze.from_text(".....\n.#.#.\n..C.M")
    routes = [maze.with_mouse(cell) for cell in maze.free]
    moves = np.array([[route.next_move() == move for move in ("left", "down", "up", "right", "")] for route in routes])
    values = np.array([-route.distance() for route in routes], float)
    above, below, _ = plot_policy(PolicyMap(maze, maze.free, moves.astype(float), values)).axes
    tips = {
        (x, y): (round(x + u), round(y + v))
        for arrows in above.collections
        for x, y, u, v in zip(arrows.X, arrows.Y, arrows.U, arrows.V, strict=True)
    }
    assert tips == {route.mouse: route.path()[1] for route in routes}
    heat = below.images[-1]
    assert heat.origin == "lower" and [heat.get_array()[y, x] for x, y in maze.free] == values.tolist()
