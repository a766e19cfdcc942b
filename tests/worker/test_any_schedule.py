"""Random configs, requests and orders of events, over the simulator's model. With no network in the
way, sequences can be longer and pools fuller than they are there."""

import dataclasses
import random
from collections import Counter, deque

from disagg_worker.core.request import Finish, GenerationParams, Request
from disagg_worker.core.sequence import FinishedStep, LogitsParams, SamplingParams
from disagg_worker.scheduler.scheduler import Scheduler
from tests.simulation import model, pools
from tests.simulation.setups import pick_architecture, pick_setup

SEEDS = 120
LONGEST = 40


def test_every_request_gets_its_tokens_and_logprobs_and_no_block_goes_astray():
    seen = Counter()
    for seed in range(SEEDS):
        seen += Run(seed).to_the_end()
    assert seen.keys() == {"preempted", "preempted while scored", "reused", "restored", "accepted"}


class Run:
    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.weights = model.Weights(0, pick_architecture(self.random))
        setup = pick_setup(self.random, "decode", self.weights.architecture, LONGEST)
        self.config = dataclasses.replace(setup.config, max_waiting=99, max_batch_size=6)
        self.scheduler = Scheduler(self.config)
        self.model = model.Model(self.weights, self.config, setup.topology)
        self.stem = self.random.choices(range(model.POISON), k=LONGEST)
        self.in_flight = deque()
        self.last_step = FinishedStep()
        self.seen = Counter()

    def to_the_end(self):
        scheduler, rate = self.scheduler, self.random.random
        requests = [self.pick_request() for _ in range(6)]
        to_come = requests[::-1]
        for _ in range(2000):
            if to_come and rate() < 0.5:
                scheduler.add(to_come.pop())
            if scheduler.active and rate() < 0.01:
                scheduler.end(self.random.choice(list(scheduler.active)), Finish.CANCELLED)
            self.launch()
            if self.in_flight:
                self.land()
            elif not to_come and not scheduler.active and not scheduler.waiting:
                break
        for request in requests:
            self.check(request)
        assert scheduler.usage.held == 0, self.seed
        assert not (self.config.reserve and scheduler.totals.preemptions), self.seed
        return self.seen + Counter(restored=scheduler.swaps.restored_blocks)

    def pick_request(self):
        pick = self.random
        prompt = self.stem[: pick.choice([0, 8, 17, 24])] + [pick.randrange(2)] * pick.randint(1, 6)
        max_length = pick.randint(len(prompt) + 1, LONGEST)
        sampling = SamplingParams(temperature=pick.randrange(2), seed=pick.randrange(9))
        answer = model.answer(self.weights, prompt, sampling, max_length - len(prompt))
        generation = GenerationParams(
            max_length,
            min_length=pick.choice([0, pick.randint(0, max_length)]),
            stop_tokens=tuple(pick.choices(answer, k=pick.randrange(2))),
            sampling=sampling,
            generated_tokens=pick.choice([0, 0, pick.randrange(len(prompt))]),
            logits_params=pick.choice([None, None, LogitsParams(logprobs=1, prompt_logprobs=1)]),
        )
        return Request(prompt, generation)

    def launch(self):
        scheduler, config = self.scheduler, self.config
        assert (pools.miscounted(scheduler) or pools.hoarded(scheduler)) is None, self.seed
        scheduler.admit()
        while len(self.in_flight) <= config.overlap and (
            scheduler.allocate_slots() or not self.in_flight
        ):
            if any(r.preemptions and r.unscored for r in scheduler.waiting):
                self.seen["preempted while scored"] += 1
            if not (works := scheduler.plan(config.max_batch_tokens)):
                break
            step = scheduler.begin(works)
            dp_ranks = [seq.dp_rank for seq in step.seqs]
            assert dp_ranks == sorted(dp_ranks), self.seed
            assert step.tokens <= config.max_batch_tokens, self.seed
            assert sum(seq.outputs for seq in step.seqs) <= config.max_outputs, self.seed
            assert all(seq.end + seq.propose < LONGEST for seq in step.seqs), self.seed
            self.in_flight.append((scheduler.swaps.take(), step))

    def land(self):
        scheduler, (swaps, step) = self.scheduler, self.in_flight.popleft()
        self.model.swap(swaps)
        seqs = self.last_step.resolve(step.seqs)
        read, written = pools.blocks_of_step(seqs, self.config)
        complaint = pools.unheld(scheduler, read + written) or pools.shared(scheduler, written)
        assert complaint is None, self.seed
        states = self.model.begin(seqs)
        if self.random.random() < 0.05:
            scheduler.abandon(step)
            for swaps, failed in self.in_flight:
                self.model.swap(swaps)
                scheduler.abandon(failed)
            self.in_flight.clear()
            return
        for layer in range(self.weights.architecture.layers):
            self.model.run_layer(layer, seqs, states)
        self.last_step = FinishedStep(seqs, self.model.finish(seqs, states))
        scheduler.complete(step, self.last_step.outputs)

    def check(self, request):
        wanted, length = request.params, request.initial_length
        assert request.outcome is not None, self.seed
        if request.outcome is Finish.CANCELLED:
            return
        lengths = wanted.max_length - length, wanted.min_length - length
        prompt, answer = request.tokens[:length], request.tokens[length:]
        right = model.answer(self.weights, prompt, wanted.sampling, *lengths, wanted.stop_tokens)
        assert answer == right, self.seed
        if wanted.logits_params:
            named = [(-position, [token]) for position, token in enumerate(request.tokens)]
            scored = named[1 : length - wanted.generated_tokens]
            assert [entry[:2] for entry in request.prompt_logprobs] == scored, self.seed
            assert [entry[:2] for entry in request.logprobs] == named[length:], self.seed
        accepted = sum(request.drafting.acceptance.accepted)
        self.seen += Counter(
            preempted=request.preemptions, reused=request.cached, accepted=accepted
        )
