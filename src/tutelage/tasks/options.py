"""The options of a task. Each is also a flag."""

import json
from dataclasses import dataclass
from typing import Annotated, Any

from tyro.constructors import PrimitiveConstructorSpec

from tutelage.errors import UsageError, require
from tutelage.options import Options

JsonObject = Annotated[
    dict[str, Any] | None,
    PrimitiveConstructorSpec(
        nargs=1,
        metavar="JSON",
        instance_from_str=lambda words: json.loads(words[0]),
        is_instance=lambda value: value is None or isinstance(value, dict),
        str_from_instance=lambda value: [json.dumps(value)],
    ),
]

FREE_ON_RESUME = frozenset({"eval_data", "judge_url", "reward_concurrency", "tool_concurrency", "unsafe_no_sandbox"})
"""The keys of `Task.describe()` that cannot change the result. The fingerprint covers what `eval_data` holds."""


@dataclass(kw_only=True)
class TaskOptions(Options):
    holdout: int | None = None
    """Prompts kept for evaluation; 0 switches it off. By default a tenth of them, at most 100."""
    eval_data: str | None = None
    """A separate evaluation set: a file, a dataset folder or a Hub name."""
    subset: str | None = None
    """The configuration of a Hub dataset, such as main for openai/gsm8k."""
    split: str | None = None
    """The split of a dataset to train on; train by default."""
    eval_split: str | None = None
    """The split to evaluate on, taken from eval_data or else from the training dataset."""
    prompt_column: str | None = None
    """The column that holds the prompt, as text or messages; by default prompt, or else messages."""
    prompt_template: str | None = None
    """Builds the prompt from columns instead, as in 'Translate: {english}'."""
    system_prompt: str | None = None
    """A system message put before every prompt."""
    raw_text: bool = False
    """Give text prompts to the model as they are, without its chat template."""
    chat_template_args: JsonObject = None
    """Arguments for the chat template, as in '{"enable_thinking": false}'."""
    reward_timeout: float = 60.0
    """Seconds that one call of a reward may take before its sample counts as unscorable."""
    reward_concurrency: int | None = None
    """Calls of a reward that may run at once; by default 16, or the number of cores for built-in checks."""
    answer_column: str | None = None
    """The column that a reward's `answer` argument reads, if it is not named answer."""
    tests_column: str | None = None
    """The column that a reward's `tests` argument reads, if it is not named tests."""
    setup_column: str | None = None
    """A column of Python code that the code reward runs before the tests."""
    pattern: str | None = None
    """The regex reward's regular expression; by default each row's pattern column."""
    schema: str | None = None
    """The json reward's JSON Schema, as JSON text or a file; by default each row's schema column."""
    judge_url: str | None = None
    """The judge reward's OpenAI-style server, as in http://localhost:8000/v1."""
    judge_model: str | None = None
    """The name of the judge model on that server."""
    judge_rubric: str | None = None
    """What the judge should look for; by default a correct and helpful reply."""
    code_timeout: float = 10.0
    """Seconds that the code reward gives a program and its tests. A slower program scores 0."""
    code_memory_mb: int = 1024
    """Megabytes of memory for each process of the code reward."""
    unsafe_no_sandbox: bool = False
    """Let the code reward run the model's code without bubblewrap, with all your permissions."""
    tools: tuple[str, ...] = ()
    """Typed functions that the model may call, each as file.py:function."""
    environment: str | None = None
    """A class that answers the model's turns, such as a game, as file.py:Class."""
    max_turns: int = 8
    """Turns of the model in one rollout. All of them, and the answers between them, share max_new_tokens."""
    tool_timeout: float = 30.0
    """Seconds for one call of a tool or of the environment."""
    tool_concurrency: int = 16
    """Rollouts whose tools or environments may run at once; 1 for code that is not thread-safe."""
    max_tool_output: int = 4000
    """Characters of a tool's result that the model sees. A longer one loses its middle."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(0, "holdout")
        self._at_least(1, "reward_concurrency")
        self._at_least(64, "code_memory_mb")
        self._positive("reward_timeout", "code_timeout", "max_turns", "tool_timeout", "tool_concurrency")
        self._positive("max_tool_output")
        if not self.tools:
            self._unused("without tools", "max_tool_output")
        if not self.tools and not self.environment:
            self._unused("without tools or an environment", "max_turns", "tool_timeout", "tool_concurrency")
        require(not self.tools or self.max_turns > 1, "With max_turns=1 no tool would ever be called. Raise it.")
        require(self.holdout != 1, "holdout=1 gives no interval. Use 2 or more, or 0 to switch evaluation off.")
        for name, value in vars(self).items():
            require(value != "", f"{name} is empty. Give it a value or leave it out.")
        if self.eval_data or self.eval_split:
            self._unused("with a separate evaluation set (eval_data or eval_split)", "holdout")
        if self.prompt_template:
            self._unused("with prompt_template", "prompt_column")
        if self.raw_text:
            self._unused("with raw_text, which skips the chat template", "system_prompt", "chat_template_args")
        try:
            json.dumps(self.chat_template_args, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise UsageError(f"chat_template_args must hold JSON values only: {error}.") from None
