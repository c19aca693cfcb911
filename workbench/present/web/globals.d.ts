// Types for the globals that the scripts use. Only `tsc` reads this file.

/** A trace or a layout. Plotly has thousands of attributes, and validates them itself. */
// biome-ignore lint/suspicious/noExplicitAny: Plotly's own type definitions would need an npm install.
type PlotlyAttributes = Record<string, any>;

interface PlotlyFigure {
  data: PlotlyAttributes[];
  layout: PlotlyAttributes;
}

/** An element in which Plotly has drawn. */
interface PlotlyElement extends HTMLDivElement, PlotlyFigure {
  on(event: string, listener: (data: PlotlyAttributes) => void): void;
}

declare const Plotly: {
  react(node: HTMLElement, data: PlotlyAttributes[], layout: PlotlyAttributes, config: object): Promise<unknown>;
  relayout(node: HTMLElement, changes: PlotlyAttributes): Promise<unknown>;
  toImage(figure: PlotlyFigure, options: object): Promise<string>;
  purge(node: HTMLElement): void;
};

/** The build of dagre in the netron package. `layout` writes its results into the nodes, the edges and `state`. */
declare module "netron/dagre.js" {
  export function layout(nodes: object[], edges: object[], options: object, state: object): void;
}

/** What Streamlit passes to a component's default export, each time that it renders the component. */
interface StreamlitComponent<Data = string> {
  parentElement: HTMLElement;
  data: Data;
  setStateValue(name: string, value: unknown): void;
  setTriggerValue(name: string, value: unknown): void;
}

interface Window {
  /** Set by the script that `widgets_script` in __init__.py returns. */
  laneworkModules: Promise<typeof import("./main.js")>;
  /** Whether page.js has added its listeners. */
  laneworkPage?: boolean;
  /** The last click that save_text.js handled. */
  laneworkSaved?: string;
  /** The last request that show_line.js handled. */
  laneworkShownLine?: string;
}
