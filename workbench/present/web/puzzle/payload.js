/** @file The types of the JSON that `board_payload` in puzzles.py builds. Times are in µs. */

/**
 * @typedef {object} PuzzleOperation
 * @property {string} title Its layer.
 * @property {string} role Such as "forward" or "weight gradient".
 * @property {string} name The PyTorch operator.
 * @property {string} kind Decides its colour.
 * @property {number} cost
 * @property {number[]} after The operations that it depends on.
 * @property {boolean} critical
 * @property {string[]} reads
 * @property {string[]} writes
 */

/**
 * @typedef {object} Placement
 * @property {number[][]} lanes The operations on each lane, in order.
 * @property {[operation: number, awaited: number][]} waits
 */

/** @typedef {Placement & { ownWaits: boolean }} Plan `ownWaits` is true if the user places the waits. */

/**
 * @typedef {object} Puzzle
 * @property {string} name
 * @property {string} task
 * @property {string[]} hints
 * @property {string} origin Where the costs were recorded.
 * @property {PuzzleOperation[]} operations
 * @property {number} oneLane The step time on one lane.
 * @property {number} target The time to beat.
 * @property {number} bound The length of the critical path.
 * @property {number} planner The predicted time of the planner's plan.
 * @property {string} plannerNote
 * @property {Placement} start
 * @property {Placement} planners The planner's plan.
 * @property {boolean} impossible
 * @property {string} objection The reply to "It cannot be done".
 */

/** @typedef {"open" | "solved" | "race" | "deadlock"} PuzzleState */

/**
 * The server's evaluation of a plan.
 * @typedef {object} Evaluation
 * @property {Puzzle} puzzle
 * @property {number} moveId The move that it answers.
 * @property {Plan} plan With the waits that the server added.
 * @property {number | null} predicted The step time; null after a deadlock.
 * @property {Record<number, [start: number, end: number]>} slots When each operation runs.
 * @property {number[]} faulty The operations in a race or a deadlock.
 * @property {[first: number, second: number][]} races
 * @property {PuzzleState} state
 * @property {string[]} messages
 */

/**
 * @typedef {object} WrittenPlan
 * @property {string} plan As `--plan` takes it.
 * @property {boolean} ownWaits
 */

/**
 * What the user has done in a puzzle, apart from the plan on the board.
 * @typedef {object} Progress
 * @property {number} hints How many hints are shown.
 * @property {boolean} sawPlanner
 * @property {boolean} claimed The user has answered that it cannot be done.
 * @property {WrittenPlan | null} solution The first plan of the user's own that beat the target.
 */

/** @typedef {WrittenPlan & { moveId: number, progress: Progress }} Move What the board sends to the Streamlit page. */

/** @typedef {{ evaluation: Evaluation, progress: Progress, large: boolean }} BoardView What the page sends back. */

export {};
