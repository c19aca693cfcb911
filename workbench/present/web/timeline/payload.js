/** @file The types of the JSON that `timeline_payload` in charts/timeline.py builds. */

/** @import { Focus } from "../core/channel.js" */

/** @typedef {number} StringId An index into the payload's `strings`. 0 stands for no text. */

/** @typedef {"phase" | "layer" | "fragment" | "kind" | "lane"} ColourMode */

/**
 * @typedef {object} TimelinePayload
 * @property {string} key Identifies the view's state in the URL.
 * @property {PanelData[]} panels
 * @property {(string | null)[]} strings
 * @property {ColourMode} colour The initial colour mode.
 * @property {boolean} critical Whether the critical path is highlighted initially.
 * @property {Focus | null} [focus] The initial focus.
 * @property {string} [layerTitle] What to call a kernel's layer. A trace calls it "Operator".
 */

/** @typedef {PanelFacts & KernelColumns} PanelData */

/**
 * @typedef {object} PanelFacts
 * @property {string} title
 * @property {string} detail Facts about the step, separated by " · ".
 * @property {boolean} predicted
 * @property {boolean} eager Whether Python launched each operation.
 * @property {boolean} onGpu
 * @property {boolean} setsRange Whether the initial zoom must show all of this panel.
 * @property {string} piece What a part of the batch is called: "fragment" or "micro-batch".
 * @property {string[]} lanes The name of each row.
 * @property {string} laneNoun "stream", "thread" or "process".
 * @property {number[]} highPriorityLanes
 * @property {number | null} unmatchedLane The extra row for kernels that were not matched to an operation.
 * @property {OperationColumns} operations
 * @property {TraceColumns} [trace] Only a profiler trace's panels have this.
 */

/**
 * From charts/trace_panels.py and charts/host_panel.py.
 * @typedef {object} TraceColumns
 * @property {boolean} isHost Whether the rows are the host's threads, and not a GPU's streams.
 * @property {number} windowEndUs The end of the time that is shown, which may be after the last kernel's.
 * @property {number[]} tracks For each row, the first row of its stream or thread.
 * @property {WaitCause[]} [cause] For each kernel, why its stream was idle before it,
 * @property {(number | null)[]} [awaited] the kernel on another stream that it probably waited for,
 * @property {(number | null)[]} [launchedBy] and its launch in the host's panel.
 */

/** @typedef {"host" | "synchronisation" | "another stream" | "queued" | "unknown"} WaitCause */

/**
 * Each array has one item per kernel, in order of start time. Times are in µs.
 * @typedef {object} KernelColumns
 * @property {number[]} start
 * @property {number[]} duration
 * @property {(number | null)[]} alone The duration when run serially.
 * @property {number[]} lane
 * @property {StringId[]} name
 * @property {StringId[]} short
 * @property {StringId[]} kind
 * @property {StringId[]} layer
 * @property {StringId[]} phase
 * @property {StringId[]} launch
 * @property {(number | null)[]} fragment
 * @property {(number | null)[]} operation
 */

/**
 * The operations that launched the kernels. A trace has none.
 * @typedef {object} OperationColumns
 * @property {StringId[]} name
 * @property {StringId[]} layer
 * @property {StringId[]} shapes
 * @property {(number | null)[]} site
 * @property {Record<number, number[]>} waits For an operation, those on other lanes that it waits for.
 * @property {number[][]} after For each operation, those that it depends on.
 * @property {number[]} critical The operations on the critical path.
 */

export {};
