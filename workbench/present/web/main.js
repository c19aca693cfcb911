/**
 * @file The entry point: registers the widgets, and exports what the pages and the HTML files call.
 *
 * Python renders a view as HTML. An element with `data-widget="timeline"` holds its payload in a JSON script element,
 * and `mountWidgets` turns it into an instance of the class that is registered here under that name.
 */

import { showDefinitionsOfTerms } from "./core/definitions.js";
import { find } from "./core/dom.js";
import { mountWidgets, registerWidgets } from "./core/mounting.js";
import { reloadWhenLinkedViewChanges } from "./core/view_state.js";
import { fitChartsToPaperWhenPrinting } from "./export/print.js";
import { NetworkWidget } from "./network/network.js";
import { showBoard } from "./puzzle/board.js";
import { TimelineWidget } from "./timeline/timeline.js";
import { ContentsWidget } from "./widgets/contents.js";
import { FigureWidget, reuseLiveFigures } from "./widgets/figure.js";
import { GuessWidget } from "./widgets/guess.js";
import { LayerTableWidget } from "./widgets/layer_table.js";
import { PlayerWidget } from "./widgets/player.js";
import { ZoomTableWidget } from "./widgets/zoom_table.js";

registerWidgets({
  contents: ContentsWidget,
  figure: FigureWidget,
  gaps: ZoomTableWidget,
  guess: GuessWidget,
  layers: LayerTableWidget,
  network: NetworkWidget,
  player: PlayerWidget,
  steps: ZoomTableWidget,
  timeline: TimelineWidget,
});
reloadWhenLinkedViewChanges();
showDefinitionsOfTerms();

/** Draw the widgets of a standalone HTML file. */
export function mountStandalone() {
  fitChartsToPaperWhenPrinting();
  return mountWidgets(find(document, ".lw"));
}

export { mountWidgets, reuseLiveFigures, showBoard };
