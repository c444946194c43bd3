"""Gives the reference the ranks' random draws, and makes its BatchNorm see their chunks of the batch."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from dpaudit.compare.events.draw_facts import BATCH_NORM, draw_key, generator_of, row_sums, row_sums_near
from dpaudit.compare.events.tape import Event
from dpaudit.compare.reference import rank_groups, row_order
from dpaudit.compare.reference.replay_state import ReplayState
from dpaudit.core.torch_private import autograd as private_autograd
from dpaudit.core.torch_private import dispatcher as private_dispatcher


class Draws:
    """Replays the ranks' random draws and BatchNorm chunks in the reference."""

    def __init__(self, state: ReplayState) -> None:
        self._state = state
        self._made: dict[Hashable, Any] = {}  # since the last backward, for checkpoints to repeat

    @property
    def has_drawn(self) -> bool:
        """Whether a training draw or a BatchNorm has been replayed since the last backward."""
        return bool(self._made)

    def forget(self) -> None:
        """Drop what was kept for activation checkpointing to repeat, after a backward."""
        self._made.clear()

    def _events(self, key: Hashable, shape: Sequence[int]) -> list[Event]:
        """Take the ranks' events for a draw of this shape.

        When accumulating, an evaluation's batch is still concatenated.
        """
        heads = self._state.tape.heads(key)
        is_joined = len(heads) > 1 and all(event.facts.shape[:1] != tuple(shape[:1]) for event in heads)
        return self._state.tape.take(key) if is_joined and not torch.is_grad_enabled() else self._state.take(key)

    def replace(self, name: str, drawn: Tensor, in_model: bool, is_evaluating: bool) -> bool:
        """Overwrite ``drawn`` with what the ranks drew. Return False if the runs' work is unequal from here on."""
        batch, memo = self._state.batch, (name, generator_of(drawn).get_state().numpy().tobytes(), drawn.shape)
        is_equal = True
        if private_autograd.in_backward():
            value = self._made.get(memo)
        else:
            events = self._events(draw_key(name, drawn), drawn.shape)
            with private_dispatcher.unobserved():
                value, is_exact = self._joined(name, drawn, events, in_model) if events else (None, False)
            if is_evaluating:
                is_equal = is_exact and not (batch.reads_own_samples and len(events) > 1)
            else:
                self._made[memo] = value
                # A draw that makes the batch does no harm, since the batch is replaced as it enters the model.
                is_equal = is_exact or not (in_model or batch.from_loader or drawn.numel() == 1)
        if value is not None:
            with private_dispatcher.unobserved():
                if value.shape != drawn.shape:
                    drawn.resize_(value.shape)
                drawn.copy_(value)
        return is_equal

    def _joined(self, name: str, drawn: Tensor, events: list[Event], in_model: bool) -> tuple[Tensor | None, bool]:
        """Return the ranks' draws as one tensor like ``drawn``, or None; and whether that holds all that they drew."""
        state = self._state
        pieces, shape = [event.value for event in events], tuple(drawn.shape)
        if pieces[0].shape == shape and (len(pieces) == 1 or len(state.batch.layout.order or ()) not in shape[:1]):
            lengths = tuple(len(piece) for piece in pieces if piece.ndim)
            if row_order.all_equal(pieces):
                return pieces[0], True
            is_by_sample = state.batch.from_loader and lengths == state.batch.layout.sizes
            if in_model or not is_by_sample:
                return pieces[0], False
            # The script has sized it by the batch size of one rank.
            shape = len(state.batch.layout.order or range(sum(lengths))), *shape[1:]
        if (axis := row_order.batch_axis([piece.shape for piece in pieces], shape, state.batch.layout)) is None:
            fewer = rank_groups.by_group(events, state.batch.groups.values(), shape, state.batch.layout.sizes)
            return self._joined(name, drawn, fewer, in_model) if fewer else (None, False)
        sums = [event.facts.sums for event in events]
        our_sums = row_sums_near(drawn) if axis == 0 and shape == drawn.shape else None
        places = row_order.best_positions([piece.shape[axis] for piece in pieces], state.batch.layout, sums, our_sums)
        if name == "randperm":
            starts = torch.tensor([0, *map(len, pieces)]).cumsum(0)
            partners = torch.cat([piece + start for piece, start in zip(pieces, starts, strict=False)])
            return (places.argsort()[partners[places]], True) if len(places) == len(partners) else (None, False)
        # Several rows for each sample may lie side by side or in blocks. Only row sums, on the first axis, tell which.
        sizes = state.batch.layout.sizes
        is_order_known = axis == 0 or len(pieces) != len(sizes) or len(sizes) == 1 or shape[axis] <= sum(sizes)
        return row_order.joined(pieces, axis, places, drawn if shape == drawn.shape else None), is_order_known

    def chunks(self, values: Tensor, name: str = BATCH_NORM) -> list[Tensor | None]:
        """Return the rows that each device had together in this operation, or [] if one device had them all.

        The first chunk's statistics are kept; None stands for rank 0 where it had no batch.
        """
        with private_dispatcher.unobserved():
            our_sums = row_sums(values)
            memo = name, our_sums.numpy().tobytes()
        if private_autograd.in_backward():
            return self._made.get(memo, [])
        events = self._events(draw_key(name, values), values.shape)
        lengths = [event.facts.shape[0] for event in events]
        chunks: list[Tensor | None] = []
        if events and sum(lengths) == len(values) and (len(events) > 1 or events[0].rank):
            with private_dispatcher.unobserved():
                places = row_order.best_positions(
                    lengths, self._state.batch.layout, [event.facts.sums for event in events], our_sums
                )
                if len(places) == len(values):
                    chunks = [None] if events[0].rank else []
                    chunks += places.argsort().split(lengths)
        self._made[memo] = chunks
        return chunks
