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
import { DeckWidget } from "./lesson/deck.js";
import { DiagramWidget } from "./lesson/diagram.js";
import { GuessWidget } from "./lesson/guess.js";
import { KnobWidget } from "./lesson/knob.js";
import { LayerBoxesWidget } from "./lesson/layer_boxes.js";
import { PlayerWidget } from "./lesson/player.js";
import { NetworkWidget } from "./network/network.js";
import { showBoard } from "./puzzle/board.js";
import { TimelineWidget } from "./timeline/timeline.js";
import { ContentsWidget } from "./widgets/contents.js";
import { FigureWidget, reuseLiveFigures } from "./widgets/figure.js";
import { LayerTableWidget } from "./widgets/layer_table.js";
import { ZoomTableWidget } from "./widgets/zoom_table.js";

registerWidgets({
  contents: ContentsWidget,
  deck: DeckWidget,
  diagram: DiagramWidget,
  figure: FigureWidget,
  gaps: ZoomTableWidget,
  guess: GuessWidget,
  knob: KnobWidget,
  "layer-boxes": LayerBoxesWidget,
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
