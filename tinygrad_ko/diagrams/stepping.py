"""The forward and the backward pass through a picture, one box at a time."""

from __future__ import annotations

from tinygrad_ko.diagrams import chain_rule, wording
from tinygrad_ko.diagrams.picture import Blank, Box, Caption, Picture
from tinygrad_ko.diagrams.statistics import Statistics
from tinygrad_ko.diagrams.steps import Kind, Record, Trace
from tinygrad_ko.diagrams.wording import in_one_line, printable

_COLUMNS = ["to", "incoming gradient", "", "local derivative", "", "outgoing gradient"]
_MAX_ROWS = 4
_MAX_TERMS = 6
_MAX_FORMULA = 40  # characters


class Stepper:
    """Step 0 of a pass is its start. After that, each step goes through one box."""

    def __init__(self, trace: Trace, picture: Picture) -> None:
        self._trace, self._picture, self._users = trace, picture, picture.users()
        self._boxes = {
            x.step.record: x for x in picture.boxes if x.step.record and x.kind is not Kind.OUTPUT
        }
        ops = (Kind.OP, Kind.MODULE, Kind.SUMMARY)
        self.forward = [box for box in picture.boxes if box.kind in ops]
        self._uses = {box: chain_rule.uses_of_inputs(trace, box) for box in self.forward}
        self.backward = [box for box in reversed(self.forward) if self._uses[box]]
        self._forward_turns = {box: turn for turn, box in enumerate(self.forward, 1)}
        self._turns = {box: turn for turn, box in enumerate(self.backward, 1)}
        self._shares: dict[tuple[Box, Record], Statistics | None] = {}

    def value_known_at(self, box: Box) -> int:
        """The forward step that computes the value on the wire of `box`."""
        maker = box.inputs[0].maker if box.kind is Kind.OUTPUT else box.maker
        return self._forward_turns.get(maker, 0)

    def gradient_known_at(self, box: Box) -> int:
        """The backward step that completes the gradient on the wire of `box`."""
        later = [user for user in self._users[box] if box in user.inputs]
        return max(
            (self.gradient_known_at(x) if x.kind is Kind.JOIN else self.turn(x) for x in later),
            default=0,
        )

    def turn(self, box: Box) -> int:
        """The backward step that goes through `box`, or 0 if none does."""
        return self._turns.get(box, 0)

    def show(self, step: int) -> None:
        """Have the picture show the state after `step` backward steps."""
        if not self.backward:
            raise ValueError("step needs a graph with gradients, and this one has none.")
        if step > len(self.backward):
            raise ValueError(f"step is {step}, but this backward pass has {len(self.backward)}.")
        for box in self._picture.boxes:
            box.is_current = step > 0 and self.turn(box) == step
            if self.gradient_known_at(box) > step:
                box.below = list(map(Blank, box.below))
                box.tooltip = box.tooltip.partition("\ngradient: ")[0]
            if self.turn(box) > step:
                box.shares = {x: list(map(Blank, lines)) for x, lines in box.shares.items()}
        self._picture.caption = self.backward_caption(step)

    def _name(self, record: Record, depth: int = 2) -> str:
        """What the picture calls a value: by its name, its formula, or the box that computes it."""
        box = self._boxes.get(record)
        if box is None:
            return printable(record.name or ("constant" if record.equation is None else "value"))
        if box.is_leaf or box.name:
            return printable(record.name or box.name) if box.step.repeats else box.name
        if box.kind is Kind.OP and depth:
            formula = wording.expression(record, lambda x: self._name(x, depth - 1))
            if len(formula) <= _MAX_FORMULA:
                return formula
        return f"{box.maker.title}(…)" if box.maker.title[:1].isalnum() else "…"

    def results(self, box: Box) -> list[Record]:
        """The values on the wires that leave `box`."""
        wires = [box, *(x for x in self._users[box] if x.kind is Kind.RESULT)]
        return [x.step.record for x in wires if x.step.record]

    def _heading(self, direction: str, step: int, boxes: list[Box]) -> str:
        box = boxes[step - 1]
        rounds = [group.frame.rounds for group in box.groups if group.repeated]
        within = f", in the first of {len(rounds[-1]):,} rounds" if rounds else ""
        return f"{direction} step {step} of {len(boxes)}:  {box.title}{within}"

    def forward_caption(self, step: int) -> Caption:
        """Which values go into the box of this step, and which come out."""
        if step == 0:
            return Caption("Forward pass", remarks=["At the start, only the inputs are known."])
        box = self.forward[step - 1]
        sources = [x.inputs[0] if x.kind is Kind.JOIN else x for x in box.inputs]
        inputs = [x.step.record for x in sources if x.step.record][:_MAX_ROWS]
        given = ";  ".join(f"{self._name(x)} = {in_one_line(x.values)}" for x in inputs)
        results = ";  ".join(
            (f"{printable(x.name)} = " if x.name else "") + in_one_line(x.values)
            for x in self.results(box)
        )
        rows = [["inputs", "", "op", "", "result"], [given, "→", box.title, "→", results]]
        return Caption(self._heading("Forward", step, self.forward), rows)

    def backward_caption(self, step: int) -> Caption:
        """The chain rule at the box of this step, and the sums that it completes."""
        if step == 0:
            ends = [(x.title, x.step.record) for x in self._picture.boxes if x.kind is Kind.OUTPUT]
            known = [(name, x.grads) for name, x in ends if x and x.grads][:_MAX_ROWS]
            remarks = [f"It starts at {x}, whose gradient is {in_one_line(g)}." for x, g in known]
            return Caption("Backward pass", remarks=remarks)
        box = self.backward[step - 1]
        caption = Caption(self._heading("Backward", step, self.backward), [_COLUMNS])
        uses = self._uses[box]
        sources = sorted(uses, key=lambda source: source not in self._boxes)
        for source in sources[:_MAX_ROWS]:
            caption.rows += self._rows(box, source)
            if (total := self._sum(source, step)) is not None:
                caption.remarks.append(total)
        if len(sources) > _MAX_ROWS:
            caption.remarks.append(f"{len(sources) - _MAX_ROWS:,} more get a gradient likewise.")
        return caption

    def _share(self, box: Box, source: Record) -> Statistics | None:
        if (box, source) not in self._shares:
            self._shares[box, source] = chain_rule.share(self._uses[box][source])
        return self._shares[box, source]

    def _rows(self, box: Box, source: Record) -> list[list[str]]:
        grads = [x.grads for x in self.results(box) if x.grads]
        incoming = ";  ".join(map(in_one_line, grads)) or "its gradients"
        uses = self._uses[box][source]
        if box.step.closed is None:
            shares = [self._share(box, source)] if len(uses) == 1 else []
            shares = shares or [chain_rule.share([use]) for use in uses[:_MAX_ROWS]]
            slopes = [chain_rule.local_derivative(x, self._name) for x in uses[:_MAX_ROWS]]
        else:
            shares, slopes = [self._share(box, source)], [f"Jacobian of {box.title}"]
        return [
            [self._name(source), incoming, "×", slope, "=", in_one_line(x) if x else "not kept"]
            for slope, x in zip(slopes, shares, strict=True)
        ]

    def _sum(self, source: Record, step: int) -> str | None:
        """What is said of a value with several uses, once this step has added its share."""
        users = [box for box in self.backward if source in self._uses[box]]
        counts = [len(self._uses[box][source]) for box in users]
        own = self.backward[step - 1]
        if source.grads is None or source.uses == (counts[0] if own.step.closed else 1):
            return None
        name, total = self._name(source), in_one_line(source.grads)
        if users[-1] is not own:
            return f"This is one branch's share of the gradient of {name}. More is to come."
        if len(users) == 1 and not own.step.closed:
            shares = [chain_rule.share([use]) for use in self._uses[own][source][:_MAX_TERMS]]
            is_whole = len(shares) == source.uses
        else:
            shares = [self._share(box, source) for box in users[:_MAX_TERMS]]
            is_whole = sum(counts[:_MAX_TERMS]) == source.uses
        if not (is_whole and all(x and wording.is_tiny(x) for x in shares)):
            return f"The shares of all {source.uses:,} uses of {name} add up to {total}."
        terms = [in_one_line(x) for x in shares if x]
        added = " + ".join(f"({x})" if x[0] == "−" and i else x for i, x in enumerate(terms))
        return f"The branches meet at {name}, so their shares add up: {added} = {total}."
