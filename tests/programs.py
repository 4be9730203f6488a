"""Agents as users write them, on OpenAI's own libraries."""

import asyncio
import contextlib
import itertools
import json
import os
import subprocess
import sys
import time
import urllib.request

SEEN = {}  # what the agents of this process have noted, for their test
ASKED = [{"role": "user", "content": "2 + 3?"}]
ADD = {
    "name": "add",
    "description": "Adds.",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}},
}
TOOLS = [{"type": "function", "function": ADD}]


def client_of(base_url, api_key, **options):
    import openai

    return openai.OpenAI(base_url=base_url, api_key=api_key, **options)


def say(base_url, api_key, *contents, roles=("user", "assistant"), **options):
    """One call with the standard library, which starts faster than any client."""
    messages = [{"role": role, "content": text} for role, text in zip(itertools.cycle(roles), contents, strict=False)]
    body = json.dumps({"model": "policy", "messages": messages, **options}).encode()
    request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
    with urllib.request.urlopen(request) as response:
        return json.load(response)["choices"][0]["message"]["content"]


def delegated(base_url, api_key):
    """Runs the function that a test has put into SEEN."""
    return SEEN["agent"](client_of(base_url, api_key))


def branching(base_url, api_key, prompt):
    """Goes on twice from its first reply, asks a sub-agent, and ends on an edited history."""
    first = say(base_url, api_key, prompt)
    second = say(base_url, api_key, prompt, first, "g")
    say(base_url, api_key, "h h")
    say(base_url, api_key, prompt, first, "h")
    say(base_url, api_key, prompt, first, "g", second, "e")
    return len(say(base_url, api_key, prompt, f"{first}f", "e"))


def forgetful(base_url, api_key, prompt):
    say(base_url, api_key, prompt)


def limited(base_url, api_key, prompt):
    """Each call has limits of its own."""
    say(base_url, api_key, prompt, max_tokens=2)
    return float(bool({*say(base_url, api_key, prompt, stop=list("efgh"))} & {*"efgh"}))


async def with_the_sdk(base_url, api_key, model, prompt, api, streamed):
    import agents
    import openai

    @agents.function_tool
    def add(a: int, b: int) -> int:
        """Adds."""
        return a + b

    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
    policy, counted = getattr(agents, api)(model, client), agents.ModelSettings(include_usage=True)
    agent = agents.Agent("adder", instructions="Use tools.", tools=[add], model=policy, model_settings=counted)
    settings = agents.RunConfig(tracing_disabled=True)
    if streamed:
        result = agents.Runner.run_streamed(agent, prompt, run_config=settings)
        assert [event async for event in result.stream_events()]
    else:
        result = await agents.Runner.run(agent, prompt, run_config=settings)
    assert result.context_wrapper.usage.output_tokens >= 2
    return float(result.final_output == "5")


def in_a_child(base_url, api_key, code):
    given = os.environ | {"OPENAI_BASE_URL": base_url, "OPENAI_API_KEY": api_key}
    return float(subprocess.run([sys.executable, "-c", code], env=given, capture_output=True, check=True).stdout)


async def misbehaving(base_url, api_key):
    """Does what the policy tells it."""
    match say(base_url, api_key, "What now?"):
        case "raise":
            raise KeyError(api_key)
        case "exit":
            sys.exit(3)
        case "text":
            return "good"
        case "none":
            return None
        case "wait":
            try:
                await asyncio.sleep(600)
            finally:
                SEEN["cleaned up"] = True
        case "spin":
            while True:
                pass
        case "child":
            subprocess.run([sys.executable, "-c", "import time; time.sleep(600)"])
        case "async child":
            child = await asyncio.create_subprocess_exec("sleep", "600")
            await child.wait()
        case "reads":
            child = subprocess.Popen(["sleep", "600"], stdout=subprocess.PIPE)
            SEEN["never waited for"] = child
            child.stdout.read()
        case "retries":
            while True:
                with contextlib.suppress(OSError):
                    say(base_url, api_key, "What now?")
                time.sleep(0.2)
        case "calls":
            while True:
                say(base_url, api_key, "What now?")
    return -2.0


def unreliable(base_url, api_key, prompt, behaviour, pause=0):
    """Fails on some rows, in the way that their `behaviour` names."""
    print("my key is", api_key)
    reply = say(base_url, api_key, prompt)
    if behaviour == "raises":
        raise ValueError(f"refused {api_key}")
    if behaviour == "dies":
        os._exit(5)
    time.sleep(pause)
    return len(say(base_url, api_key, prompt, reply, "g"))
