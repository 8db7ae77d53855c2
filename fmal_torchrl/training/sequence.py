"""The loop over a sequence of tasks: section 3 of the paper."""

from contextlib import closing
from dataclasses import asdict

from fmal_torchrl.core.seeding import derive_seed, seed_all
from fmal_torchrl.core.user_code import without_arguments
from fmal_torchrl.models.policy_file import read_weights, save_policy, stage_file
from fmal_torchrl.training.boundary import Boundary, publish
from fmal_torchrl.training.experiment import Experiment
from fmal_torchrl.training.learner import Learner
from fmal_torchrl.training.stopping import uninterrupted


def learn_sequence(run: Experiment) -> None:
    """Each step skips what the state says is done, which is all that resuming and extending take."""
    state, results = run.state, run.state.results
    try:
        if state.step == 0:
            save_policy(state.agent, state.agent, stage_file(state.out, 0))
        run.evaluator.learner("untrained", 0)
        for stage in range(len(results.sequence)):
            boundary = Boundary(run, stage)
            if state.step < boundary.step:
                _train(run, stage)
            boundary.keep_learner()
            run.evaluator.learner("after_task", boundary.step)
            boundary.remember_and_deliver()
        publish(state)
    except KeyboardInterrupt:
        state.checkpoints.flush()
        raise
    vars(results).update(state.method.describe(results.sequence))
    if state.adapted:
        results.unadapted = state.method.describe(results.sequence, adapted=False, altered=state.altered)
    results.steps_per_second, results.config = state.step / results.seconds["training"], asdict(run.config)


def _train(run: Experiment, stage: int) -> None:
    config, state, results, size = run.config, run.state, run.state.results, run.config.ppo.rollout_size
    name, first = results.sequence[stage], state.step % results.steps_per_task // size
    position = (stage, first) if first else (stage,)  # A resume starts new episodes, on streams that are unused.
    seed_all(derive_seed(config.seed, "train", *position))
    if not first:
        _inherit_network(run, stage)
        state.method.begin_task(name)
    learner = Learner(state.agent, state.method, name, config.ppo, run.hardware)
    if first:
        learner.load_state_dict(state.within_task)
    env = run.games.make(results.task(name), ("levels", *position), config.ppo.num_envs, training=True)
    numbers = range(first, config.rollouts_per_task)
    with closing(learner.updates(env, numbers)) as updates:
        for number in numbers:
            if number and config.eval.every and number * size % config.eval.every < size:
                run.evaluator.learner("periodic", state.step)
            with state.doing("training", f"task {stage + 1}/{len(results.sequence)} {name}"):
                rollout, terms = next(updates)
            with uninterrupted():
                with state.doing("training"):
                    state.method.observe(rollout)
                state.step += size
                state.within_task = {} if number == numbers[-1] else learner.state_dict()
                state.check_budget(config.memory.budget)
                try:
                    state.report(terms | {"task": stage})
                finally:
                    state.save(now=number == numbers[-1])


def _inherit_network(run: Experiment, stage: int) -> None:
    state, results = run.state, run.state.results
    name = results.sequence[stage]
    source = stage if state.method.recalls else state.method.network_for(name, results.sequence[:stage])
    if source != stage:
        state.agent.load_state_dict(read_weights(stage_file(state.out, source)))
    last_played = results.sequence[source - 1] if source else name
    old, new = (without_arguments(results.task(each).game) for each in (last_played, name))
    if run.config.fresh_outputs and old != new and not state.method.starts_fresh:
        state.agent.reset_outputs()
