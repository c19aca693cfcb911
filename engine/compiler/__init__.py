"""From a Step and a schedule to a CompiledStep: by following the schedule's recipe, or by auto's search."""
