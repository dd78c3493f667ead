"""Holding out passages from all through a text, in place of its end."""

from fractions import Fraction

from steadygpt.data.reading.spool import Spool

# In one round of an interleaved split, each part has a turn.
FEWEST_ROUNDS = 10
MOST_ROUNDS = 100
SHORTEST_TURN_BYTES = 256


def interleaved_bounds(spool: Spool, val: Fraction, test: Fraction) -> list[int]:
    """Return the byte offsets between which training, validation and test take turns.

    The text is divided into equal rounds, in which each of the three parts has one turn. `val` and
    `test` are the shares of the text to hold out.
    """
    held_out_bytes = spool.bytes * (val or test)  # validation's, or without that the test set's
    rounds_of_shortest_turns = held_out_bytes // SHORTEST_TURN_BYTES
    rounds = min(max(rounds_of_shortest_turns, FEWEST_ROUNDS), MOST_ROUNDS)
    held_out_turn_bytes = int(held_out_bytes / rounds)
    # Where the turns of training, validation and test end, as shares of a round.
    turn_ends = (1 - val - test, 1 - test, 1)

    bounds = [0]
    for round_number in range(rounds):
        for turn_end in turn_ends:
            rounds_passed = round_number + turn_end
            offset = int(spool.bytes * rounds_passed / rounds)
            # Move on to the next line's start, if that is within a held-out turn's length.
            bytes_to_newline = spool.bytes_at(offset, held_out_turn_bytes).find(b"\n")
            if bytes_to_newline >= 0:
                offset += bytes_to_newline + 1
            # The previous bound may have moved past this one, and the bounds must stay sorted.
            bounds.append(max(bounds[-1], spool.whole_character(offset)))
    return bounds
