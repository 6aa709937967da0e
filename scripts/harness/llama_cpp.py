"""Runs llama.cpp's own programs."""

from __future__ import annotations

import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class LlamaCpp:
    programs: Path

    def _output(self, program: str, *arguments: object) -> subprocess.CompletedProcess[str]:
        command = [str(each) for each in (self.programs / program, *arguments)]
        return subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")

    def quantized(self, source: Path, kind: str) -> Path:
        """Return a copy of that kind, such as Q4_0, which is made only once."""
        if not (target := source.with_name(f"{kind}.gguf")).exists():
            self._output("llama-quantize", source, target, kind)
        return target

    def rate(self, file: Path, threads: int, is_flash: bool, prompt: int, tokens: int) -> float:
        """Return the tokens a second, of a `prompt` or else of single `tokens`, after a warm-up."""
        sizes = "-p", prompt, "-n", tokens, "-t", threads, "-fa", int(is_flash), "-r", 1
        (row,) = json.loads(self._output("llama-bench", "-m", file, *sizes, "-o", "json").stdout)
        return float(row["avg_ts"])

    def step_seconds(
        self, file: Path, threads: int, is_flash: bool, conversations: int, prompt: int, steps: int
    ) -> float:
        """Return the mean time of a batched step, after a prompt for each conversation."""
        room = conversations * (prompt + steps)
        sizes = "-npp", prompt, "-ntg", steps, "-npl", conversations, "-c", room
        ways = "-t", threads, "-tb", threads, "-fa", "on" if is_flash else "off"
        said = self._output(
            "llama-batched-bench", "-m", file, *sizes, *ways, "--output-format", "jsonl"
        )
        return float(re.findall(r'"t_tg": ([\d.]+)', said.stdout + said.stderr)[-1]) / steps

    def perplexity(self, file: Path, text: Path, length: int, chunks: int) -> float:
        """It is over the second half of each chunk."""
        sizes = "-c", length, "-b", length, "--chunks", chunks, "--no-escape"
        said = self._output("llama-perplexity", "-m", file, "-f", text, *sizes)
        return float(re.findall(r"PPL = ([\d.]+)", said.stdout + said.stderr)[-1])
