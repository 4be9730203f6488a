"""What an environment actor does: it plays episodes, whose turns a rollout worker samples."""

import asyncio
import os
import resource
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from statistics import fmean

from rlsys.config.schema import Config
from rlsys.errors import blaming
from rlsys.rollout.agents.agent_episode import AgentEpisode, agent_arguments, agent_rewards, check_agent
from rlsys.rollout.agents.dialogues import Dialogue, check_environment, dialogue_rewards
from rlsys.rollout.agents.endpoint.chat import SAMPLING
from rlsys.rollout.agents.endpoint.server import Endpoint
from rlsys.rollout.agents.host import Host
from rlsys.rollout.agents.isolation import Isolated
from rlsys.rollout.agents.keys import hide_keys
from rlsys.rollout.agents.programs import AgentProgram, EnvironmentProgram, EpisodeFailed, Program
from rlsys.rollout.agents.session import Session, TurnEngine
from rlsys.rollout.agents.toolbox import Toolbox, ToolsProgram
from rlsys.rollout.agents.tools import CallReader
from rlsys.rollout.diagnostics import diagnose
from rlsys.rollout.proposers.params import SamplingParams
from rlsys.runs.journal.group_file import GroupFile
from rlsys.trajectory import Episode, Failure, Group, Prompt, Request
from rlsys.utils.functions import load_function
from rlsys.utils.waiting import cancel, in_thread, to_their_ends

MOST_PROCESSES = 32  # of isolated episodes

Player = AgentEpisode | Dialogue


def check_episodes(config: Config, prompt: Prompt) -> None:
    """Raises InputError if the job's agent, environment or tools cannot be used with this prompt."""
    with blaming(config.env.key):
        (check_agent if config.env.agent else check_environment)(config, prompt)


class EnvironmentWorker:
    """Plays up to `env.max_episodes` episodes at once, each on a thread, or if `isolated` in a process of its own."""

    def __init__(self, config: Config, *, isolated: bool = False) -> None:
        env = config.env
        self._config = config
        self._is_isolated = isolated
        self._tokenizer = config.kind.load_tokenizer()
        self._reader = CallReader(self._tokenizer)
        self._places = asyncio.Semaphore(min(env.max_episodes, MOST_PROCESSES) if isolated else env.max_episodes)
        self._units: set[asyncio.Future[list[Group]]] = set()
        self._endpoint = Endpoint() if env.agent else None
        self._listening: asyncio.Future[None] | None = None
        self.episodes = 0  # in play
        _prepare_process()
        # In a thread without an event loop, since a user's module may run one of its own as it is imported.
        self._toolbox = in_thread(lambda: Toolbox(env.tools)).result()
        self._schemas = self._toolbox.schemas()
        if spec := env.agent or env.fn:
            in_thread(lambda: load_function(spec, env.key)).result()

    async def play(
        self, engine: TurnEngine, unit: str, requests: Sequence[Request], params: SamplingParams
    ) -> list[Group]:
        """Returns a group of `params.width` episodes for each request, with those that failed set apart.

        It plays only those that a request's journal lacks. `unit` is the id of the work unit. An error of the engine's
        is raised once all episodes have ended, since those that need no further turn can still finish.
        """
        if self._endpoint:
            self._listening = self._listening or asyncio.ensure_future(self._endpoint.start())
            await asyncio.shield(self._listening)
        groups = (self._group(engine, unit, slot, request, params) for slot, request in enumerate(requests))
        task = asyncio.ensure_future(to_their_ends(*groups))
        self._units.add(task)
        try:
            return await task
        finally:
            self._units.remove(task)

    async def close(self) -> None:
        """Ends the episodes in play, closes their environments, and disconnects from the tools' servers."""
        await cancel(*self._units)
        if self._endpoint:
            await self._endpoint.close()
        self._toolbox.close()

    async def _group(self, engine: TurnEngine, unit: str, slot: int, request: Request, params: SamplingParams) -> Group:
        file = GroupFile[Episode | Failure](request.journal_file)

        async def outcome_of(member: int) -> Episode | Failure:
            if member in file.earlier:
                return file.earlier[member]
            session = Session(engine, self._tokenizer, (unit, (slot, member)), request, member, params)
            outcome = await self._play(self._player(session, params))
            await file.add(member, outcome)
            return outcome

        return file.stamped(self._as_group(await to_their_ends(*map(outcome_of, range(params.width)))))

    def _as_group(self, outcomes: Sequence[Episode | Failure]) -> Group:
        env = self._config.env
        episodes = [outcome for outcome in outcomes if isinstance(outcome, Episode)]
        rewards = agent_rewards(episodes) if env.agent else dialogue_rewards(episodes, env.max_turns)
        pairs = zip(episodes, rewards, strict=True)
        trajectories = tuple(replace(episode.trajectory, environment_reward=reward) for episode, reward in pairs)
        return Group(
            trajectories,
            diagnose(trajectories, None, frames=False) | self._counts(episodes) if episodes else {},
            exact_logprobs=all(episode.exact_logprobs for episode in episodes),
            prefilled=sum(episode.prefilled for episode in episodes),
            failures=tuple(outcome for outcome in outcomes if isinstance(outcome, Failure)),
            notes=tuple(sorted({note for episode in episodes for note in episode.notes})),
        )

    def _counts(self, episodes: Sequence[Episode]) -> dict[str, float]:
        counts = {
            "turns": fmean(episode.turns for episode in episodes),
            "segments": fmean(len(episode.trajectory.segments) for episode in episodes),
        }
        if not self._config.env.agent:
            counts["timed_out"] = fmean(episode.early_end == "timed_out" for episode in episodes)
        return counts

    def _player(self, session: Session, params: SamplingParams) -> Player:
        if self._config.env.agent:
            sampling = {name: getattr(params, name) for name in SAMPLING}
            return AgentEpisode(self._config, session, self._tokenizer, self._reader, sampling)
        return Dialogue(self._config, session, self._tokenizer, self._reader if self._schemas else None, self._schemas)

    async def _play(self, player: Player) -> Episode | Failure:
        """Plays an episode once there is a place for it, and returns it, or why it failed."""
        async with self._places:
            self.episodes += 1
            try:
                with ExitStack() as stack:
                    program = self._program(player, stack)
                    program = Isolated(program) if self._is_isolated else program
                    async with Host(program, self._config.cluster.start_timeout) as host:
                        await player.play(host)
            except EpisodeFailed as failed:
                return replace(failed.failure, conversation=player.session.conversation())
            finally:
                self.episodes -= 1
                player.session.close()
        return player.finished()

    def _program(self, player: Player, stack: ExitStack) -> Program:
        """Returns an episode's user code. An agent's key is good until the `stack` is closed."""
        env = self._config.env
        request = player.session.request
        if isinstance(player, AgentEpisode):
            assert self._endpoint is not None and env.agent is not None
            key = stack.enter_context(self._endpoint.serving(player))
            return AgentProgram(env.agent, agent_arguments(request, self._endpoint.base_url, key), env.args)
        if env.fn:
            return EnvironmentProgram(env.fn, {"seed": request.seed % 2**32, **request.row}, env.args)
        return ToolsProgram(env.tools, None if self._is_isolated else self._toolbox)


def _prepare_process() -> None:
    hide_keys()
    # An episode may hold an event loop and both ends of a connection, and Linux allows 1,024 files by default.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # An agent's client would send its key and its prompts through a proxy that the environment names.
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if exempt != "*" and "127.0.0.1" not in exempt.split(","):
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), f"127.0.0.1,{exempt}".rstrip(",")))
