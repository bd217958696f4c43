"""Random valid and invalid calls, cancels and disposals, against a plain model of what each sequence holds.

LLAMAADDON_MACHINE_STEPS sets how many steps are taken.
"""

import asyncio
import contextlib
import copy
import dataclasses
import itertools
import math
import os

from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from pytest import approx, raises
from safety.isolation import isolated, watch_for_a_hang
from safety.kit import (
    assert_close,
    cancel,
    expected_logits,
    finished_unseen,
    load,
    logits_after,
    open_context,
    span,
    started,
    text,
)

from llamaaddon import (
    AddonContextSequenceCheckpoint,
    AddonGgufMetadata,
    AddonGrammar,
    AddonGrammarEvaluationState,
    AddonJinjaRenderer,
    AddonModel,
    AddonModelLora,
    AddonSampler,
    ContextFullError,
    DecodeError,
    DisposedError,
    GrammarError,
    StateFileError,
)

STEPS = int(os.environ.get("LLAMAADDON_MACHINE_STEPS", 1500))
ROOM = 256  # for each of two sequences

sequences = st.integers(0, 1)
positions = st.one_of(st.integers(-1, 12), st.integers(-1, 300))
additions = st.tuples(sequences, st.sampled_from([1, 1, 2, 5, 20, 120]), st.sampled_from([0] * 8 + [-1, 3]))
junk = st.sampled_from([None, True, 1.0, math.nan, "1", b"1", 2**32, -(2**63), [None], {}])


@dataclasses.dataclass
class Sequence:
    positions: list = dataclasses.field(default_factory=list)
    tokens: list = dataclasses.field(default_factory=list)  # of the first cells, while they alone made them
    counted: bool = True  # the context knows of every gap

    @property
    def next(self):
        return max(self.positions, default=-1) + 1

    @property
    def is_plain(self):
        return len(self.tokens) == len(self.positions)


class Machine(RuleBasedStateMachine):
    steps = 0

    def __init__(self, files, folder):
        super().__init__()
        self.files, self.path = files, folder / "machine.state"
        self.loop = asyncio.new_event_loop()
        self.wait = self.loop.run_until_complete
        self.model = None

    @initialize(kind=st.sampled_from(["llama", "unified", "window", "hybrid", "recurrent"]))
    def start(self, kind):
        self.kind, self.is_llama, self.saved = kind, kind in ("llama", "unified"), []
        self.has_one_state = kind in ("hybrid", "recurrent")
        self.file = self.files.llama if self.is_llama else self.files.of[kind]
        self.open_model()

    def teardown(self):
        if self.model is not None:
            self.wait(self.model.dispose())
        self.loop.close()

    def open_model(self):
        self.model = self.wait(load(self.file))
        self.witness = self.wait(open_context(self.model, contextSize=1024, sequences=1))
        self.sampler, self.lora = AddonSampler(self.model), None
        self.grammar = AddonGrammarEvaluationState(self.model, AddonGrammar("root ::= [a-z]+"))
        self.open_context()

    def open_context(self):
        self.context = self.wait(
            open_context(self.model, unifiedCache=self.kind == "unified", batchSize=ROOM)
        )
        self.held, self.adapted, self.checkpoints = [Sequence(), Sequence()], False, []

    def fits(self, counts):
        if self.kind == "unified":
            return sum(counts) <= 2 * ROOM
        return self.kind == "recurrent" or max(counts) <= ROOM

    def has_forgotten(self, sequence):
        return span(self.context, sequence)[0] > min(self.held[sequence].positions, default=-1)

    @invariant()
    def positions_agree(self):
        Machine.steps += 1
        watch_for_a_hang()
        for sequence, held in enumerate(self.held):
            first, last = span(self.context, sequence)
            assert last == held.next - 1
            if self.is_llama:
                assert first == min(held.positions, default=-1)

    def fill(self, parts):
        """Make a batch. Returns the sequences after it and each part's row, or else the error that is due."""
        after, rows, error = copy.deepcopy(self.held), [], None
        self.context.initBatch(ROOM)
        for sequence, count, offset in parts:
            held = after[sequence]
            start, tokens = max(held.next + offset, 0), text(count, held.next)
            [index] = self.context.addToBatch(sequence, start, tokens, [count - 1])
            error = error if start == held.next else DecodeError
            if held.is_plain and not self.adapted:
                held.tokens += tokens
            held.positions += range(start, start + count)
            rows.append((index, list(held.tokens) if held.is_plain else None))
        if error is None and not self.fits([len(held.positions) for held in after]):
            error = ContextFullError
        return after, rows, error

    @rule(parts=st.lists(additions, min_size=1, max_size=2), probabilities=st.sampled_from([None, True]))
    def decode_and_sample(self, parts, probabilities):
        after, rows, error = self.fill(parts)
        if error:
            with raises(error) as caught:
                self.wait(self.context.decodeBatch())
            assert caught.type is error
            if error is ContextFullError:
                lengths = [len(held.positions) for held in after]
                is_known = all(held.counted for held in after)
                assert lengths[caught.value.sequence] == max(lengths) or not is_known
            return
        self.wait(self.context.decodeBatch())
        self.held = after
        index, tokens = rows[0]
        if self.is_llama and tokens and len(tokens) < 50:
            assert_close(self.context.getLogits(index), expected_logits(tokens))
        sampled = self.wait(self.context.sampleToken(index, self.sampler, *[probabilities] * 4))
        if probabilities:
            assert sorted(sampled[1][::2]) == sorted(sampled[3][::2]) and sampled[4] >= 1
        token = sampled[0] if probabilities else sampled
        assert 0 <= token < self.model.getVocabularySize()

    @rule(part=additions)
    def decode(self, part):
        self.decode_and_sample([part], None)

    @rule(parts=st.lists(additions, min_size=1, max_size=2), late=st.booleans())
    def cancel_a_decode(self, parts, late):
        async def interrupt():
            decoding = self.context.decodeBatch()
            await cancel(await (finished_unseen(decoding, self.context) if late else started(decoding)))

        self.fill(parts)
        self.wait(interrupt())
        for sequence in 0, 1:
            if not self.is_llama and span(self.context, sequence) == (-1, -1):
                self.held[sequence] = Sequence()

    @rule(sequence=sequences, start=positions, end=positions)
    def remove(self, sequence, start, end):
        if 0 <= end < start:
            with raises(ValueError, match="endPos"):
                self.context.removeTokenCellsFromSequence(sequence, start, end)
            return
        held = self.held[sequence]
        left = [p for p in held.positions if p < start or 0 <= end <= p]
        may_refuse = self.kind == "window" and span(self.context, sequence)[0] > 0
        must_refuse = self.has_one_state and 0 < len(left) < len(held.positions)
        if not self.context.removeTokenCellsFromSequence(sequence, start, end):
            assert may_refuse or must_refuse
        elif left != held.positions:
            assert not must_refuse
            kept = Sequence(left, held.tokens[: max(start, 0)], held.counted)
            self.held[sequence] = kept if left else Sequence()

    @rule(sequence=sequences)
    def empty(self, sequence):
        self.context.disposeSequence(sequence)
        self.held[sequence] = Sequence()

    @rule(sequence=sequences, start=positions, length=positions, delta=st.integers(-30, 30))
    def shift(self, sequence, start, length, delta):
        held, start = self.held[sequence], max(start, 0)
        end = start + length if length >= 0 else -1
        moved = [p + delta for p in held.positions if p >= start and (end < 0 or p < end)]
        left = [p for p in held.positions if p < start or 0 <= end <= p]
        error = None
        if self.has_one_state:
            error = RuntimeError
        elif self.kind == "window" and self.has_forgotten(sequence):
            return  # which cells are gone is llama.cpp's choice
        elif held.counted and set(moved) & set(left):
            error = ValueError
        with raises(error, match="shift") if error else contextlib.nullcontext():
            self.context.shiftSequenceTokenCells(sequence, start, end, delta)
        if not error and moved and delta:
            left += [p for p in moved if p >= 0]
            self.held[sequence] = Sequence(left, [], held.counted) if left else Sequence()

    @rule(sequence=sequences)
    def save(self, sequence):
        held = copy.deepcopy(self.held[sequence])
        state = self.wait(self.context.getSequenceState(sequence))
        self.saved = [
            *self.saved[-3:],
            (state, held if held.is_plain else Sequence(held.positions, [], False)),
        ]

    @rule(sequence=sequences, choice=st.integers(0, 3), damage=st.none() | st.integers(0), file=st.booleans())
    def restore(self, sequence, choice, damage, file):
        if not self.saved:
            self.save(1 - sequence)
        state, held = self.saved[choice % len(self.saved)]
        if damage is not None:
            state = bytearray(state)
            state[-damage % len(state)] ^= 0x55
        if file:
            self.path.write_bytes(state)
            restoring = self.context.loadSequenceStateFromFile(self.path, sequence, 2**20)
        else:
            restoring = self.context.setSequenceState(sequence, state)
        if damage is None and self.fits([len(held.positions), len(self.held[1 - sequence].positions)]):
            self.wait(restoring)
            self.held[sequence] = copy.deepcopy(held)
        else:
            with raises(StateFileError):
                self.wait(restoring)

    @rule(sequence=sequences)
    def save_to_a_file(self, sequence):
        held = self.held[sequence]
        if held.is_plain:
            self.wait(self.context.saveSequenceStateToFile(self.path, sequence, held.tokens))
            assert (
                self.wait(self.context.loadSequenceStateFromFile(self.path, sequence, 2**20)).tolist()
                == held.tokens
            )

    def check_logits(self, sequence):
        """One more token gives what it would after evaluating the sequence from its start."""
        after, [(index, tokens)], error = self.fill([(sequence, 1, 0)])
        if tokens and len(tokens) < 1024 and not error:
            self.wait(self.context.decodeBatch())
            self.held = after
            self.witness.disposeSequence(0)
            assert_close(self.context.getLogits(index), self.wait(logits_after(self.witness, tokens)))

    @rule(sequence=sequences)
    def take_a_checkpoint(self, sequence):
        checkpoint = AddonContextSequenceCheckpoint()
        self.wait(checkpoint.init(self.context, sequence))
        assert (checkpoint.minPos, checkpoint.maxPos) == span(self.context, sequence)
        self.checkpoints.append((checkpoint, copy.deepcopy(self.held[sequence])))
        if len(self.checkpoints) > 3:
            self.checkpoints.pop(0)[0].dispose()

    @rule(sequence=sequences, choice=st.integers(0, 2), back=st.sampled_from([0, 0, 0, 1, 7, -1]))
    def restore_a_checkpoint(self, sequence, choice, back):
        if not self.checkpoints:
            self.take_a_checkpoint(sequence)
        checkpoint, then = self.checkpoints[choice % len(self.checkpoints)]
        last, now = max(checkpoint.maxPos - back, -1), self.held[sequence]
        kept = Sequence([p for p in then.positions if p <= last], then.tokens[: last + 1], then.counted)
        is_described = min(len(now.tokens), len(then.tokens)) > last
        is_same = self.kind == "recurrent" or (is_described and now.tokens[: last + 1] == kept.tokens)
        if self.wait(self.context.restoreCheckpoint(checkpoint, last, sequence)):
            assert last == kept.next - 1 and (is_same or not is_described)
            self.held[sequence] = kept if kept.positions else Sequence()
        else:
            assert last >= 0 and not (is_same and (back == 0 or self.is_llama))
        self.check_logits(sequence)

    @rule(into=sequences, source=sequences)
    def copy_a_sequence(self, into, source):
        held, copying = self.held[source], self.context.copySequenceStateFromOtherSequence(into, source)
        if into == source or self.fits([len(held.positions)] * 2):
            assert self.wait(copying) == max(held.next - 1, 0)
            self.held[into] = copy.deepcopy(held)
        else:
            with raises(ContextFullError):
                self.wait(copying)
        self.check_logits(into)

    @rule(part=additions, sequence=sequences)
    def empty_during_a_decode(self, part, sequence):
        async def interrupt():
            decoding = await started(self.context.decodeBatch())
            self.context.disposeSequence(sequence)
            return await asyncio.gather(decoding, return_exceptions=True)

        after, _, error = self.fill([part])
        [outcome] = self.wait(interrupt())
        assert type(outcome) is (error or type(None))
        self.held = self.held if error else after
        self.held[sequence] = Sequence()

    @rule(from_header=st.booleans())
    def plan_the_same_model(self, from_header):
        metadata, planned = AddonGgufMetadata(), AddonModel(self.file, noAlloc=True, gpuLayers=0)
        self.wait(metadata.init([self.file]))
        self.wait(planned.init(metadata if from_header else None))
        self.wait(metadata.dispose())
        assert planned.getMemoryBreakdown() == self.model.getMemoryBreakdown()
        context = self.wait(open_context(planned, unifiedCache=self.kind == "unified", batchSize=ROOM))
        assert context.getMemoryBreakdown() == approx(self.context.getMemoryBreakdown(), rel=0.05)
        with raises(RuntimeError, match="noAlloc"):
            self.wait(context.decodeBatch())
        self.wait(planned.dispose())

    @rule(value=junk)
    def render(self, value):
        with contextlib.suppress(TypeError, ValueError):
            assert self.renderer.render({"value": value}) == str(value is None)

    @rule(scale=st.sampled_from([0, 0.5, None]))
    def apply_or_dispose_of_an_adapter(self, scale):
        if not self.is_llama:
            return
        if self.lora is None or self.lora.disposed:
            self.lora = AddonModelLora(self.model, self.files.lora)
            self.wait(self.model.loadLora(self.lora))
        if scale is None:
            self.wait(self.lora.dispose())
        else:
            self.context.setLoras([self.lora], [scale])
        self.adapted = bool(scale)

    @rule(embeddings=st.booleans(), threads=st.sampled_from([1, 1, 1, 2]))
    def change_settings(self, embeddings, threads):
        self.context.setEmbeddings(embeddings)
        self.context.setThreads(threads, 1)

    @rule(
        temperature=st.sampled_from([0, 1e-30, 1, 1e30]),
        top_k=st.integers(-1, 300),
        constrained=st.booleans(),
    )
    def configure(self, temperature, top_k, constrained):
        state = (
            AddonGrammarEvaluationState(self.model, AddonGrammar("root ::= [a-z]+")) if constrained else None
        )
        self.sampler.applyConfig(temperature=temperature, topK=top_k, seed=1, grammarEvaluationState=state)

    @rule(token=st.integers(90, 130))
    def advance_a_grammar(self, token):
        allowed = AddonSampler.canBeNextTokenForGrammarEvaluationState(self.grammar, token)
        assert allowed == (ord("a") <= token <= ord("z"))
        with contextlib.nullcontext() if allowed else raises(GrammarError):
            AddonSampler.acceptGrammarEvaluationStateToken(self.grammar, token)
        assert self.model.tokenize(self.model.detokenize([token % 128]), False).tolist() == [token % 128]

    @rule(index=st.integers(-2, 5))
    def read_whatever_is_there(self, index):
        for read in self.context.getLogits, self.context.getEmbedding, self.context.getSequenceEmbedding:
            with contextlib.suppress(RuntimeError, IndexError, ValueError):
                assert not math.isnan(read(index).sum())

    @rule(sequence=sequences, embeddings=st.booleans())
    def read_what_was_just_decoded_and_nothing_else(self, sequence, embeddings):
        context = self.context
        self.empty(sequence)
        self.change_settings(embeddings, 1)
        after, [(index, _)], error = self.fill([(sequence, 2, 0)])
        if error:
            return
        self.wait(context.decodeBatch())
        self.held = after
        assert context.getLogits(index).tolist() == context.getLogits(-1).tolist()
        with raises(IndexError):
            context.getLogits(index + 1)
        with contextlib.nullcontext() if embeddings else raises(RuntimeError, match="embeddings are off"):
            last = context.getSequenceEmbedding(sequence)
            assert len(last) == self.model.getEmbeddingVectorSize()
            assert last.tolist() == context.getEmbedding(2).tolist() != context.getEmbedding(1).tolist()
            with raises(IndexError):
                context.getSequenceEmbedding(1 - sequence)

    @rule(choice=st.integers(0), place=st.integers(0, 3), value=junk)
    def pass_junk(self, choice, place, value):
        context = self.context
        self.take_a_checkpoint(0)
        calls = [
            (context.initBatch, [1]),
            (context.addToBatch, [0, 0, [1], [0]]),
            (context.sampleToken, [-1, self.sampler]),
            (context.removeTokenCellsFromSequence, [0, 0, 1]),
            (context.shiftSequenceTokenCells, [0, 0, 1, 1]),
            (context.disposeSequence, [0]),
            (context.setSequenceState, [0, b""]),
            (context.copySequenceStateFromOtherSequence, [0, 0]),
            (context.restoreCheckpoint, [self.checkpoints[-1][0], 0, 0]),
            (AddonContextSequenceCheckpoint().init, [context, 0]),
            (AddonGgufMetadata().init, [[]]),
            (context.setLoras, [[], []]),
            (context.ensureDraftContextIsCompatibleForSpeculative, [context]),
            (self.model.detokenize, [[1]]),
            (self.model.getTokenString, [1]),
        ]
        call, arguments = calls[choice % len(calls)]
        arguments[place % len(arguments)] = value
        context.initBatch(1)
        with raises((TypeError, ValueError, IndexError, StateFileError)):
            self.wait(call(*arguments))

    @rule(victim=st.sampled_from(["sampler", "context", "model"]), part=additions, really=st.integers(0, 3))
    def dispose_with_work_in_flight(self, victim, part, really):
        if really < 3:  # let sequences grow between disposals
            return self.decode(part)
        after, _, error = self.fill([part])

        async def interrupt():
            tasks = [await started(self.context.decodeBatch())]
            tasks.append(await started(self.context.sampleToken(-1, self.sampler, True)))
            await (getattr(self, victim).dispose() or asyncio.sleep(0))
            return await asyncio.gather(*tasks, return_exceptions=True)

        decoded, _ = self.wait(interrupt())
        assert decoded is None or type(decoded) in (error, DisposedError)
        with raises(DisposedError):
            self.wait(self.context.sampleToken(-1, self.sampler))
        if victim == "sampler":
            self.sampler, self.held = AddonSampler(self.model), self.held if error else after
        else:
            getattr(self, f"open_{victim}")()


@isolated
async def test_the_surface_agrees_with_a_plain_model(files, tmp_path):
    options = settings(
        max_examples=10 + STEPS // 1000,
        stateful_step_count=100,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    Machine.steps, Machine.renderer = 0, AddonJinjaRenderer("{{ value is none }}")
    for number in itertools.takewhile(lambda _: Machine.steps < STEPS, itertools.count()):
        factory = seed(number)(lambda: Machine(files, tmp_path))
        await asyncio.to_thread(run_state_machine_as_test, factory, settings=options)
    del Machine.renderer
    print(f"{Machine.steps} steps")
