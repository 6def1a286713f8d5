import subprocess

import pytest
import tree_sitter
import tree_sitter_bash

from nemo_rl_mg.commands.convert.reading import verl_settings
from nemo_rl_mg.commands.convert.shell import commands_of
from nemo_rl_mg.commands.convert.unknowns import mark_in
from nemo_rl_mg.errors import InputError

LAUNCH = "python3 -m verl.trainer.main_ppo"
SCRIPTS = [
    r"""show a 'b c' "d \"e\" \$f \g" h\ i '' j#k  # comment""",
    "show a \\\n  b\\\nc \\\n\nA=1",
    'A="x  y"; B=$A; show $A "$A" ${B}z "${B}"z',
    'E=; show ${A:-1} "${E-2}" ${E:-3} ${A:=4} $A ${A:+5} ${N:+6} "${N:-${A}b c}" ${N:-"d e"} ${N:-[1,2]} ${1:-f}',
    "P=/a/b.c.d; show ${P##*/} ${P#*/} ${P%.*} ${P%%.*} ${P/./_} ${P//./_} ${P^^} ${#P}",
    "a=3; b=$((1024 * 2)); show $(((a + b) * 1)) $((-7 / 2)) $((-7 % 2)) $((2**10)) $(($a<<2)) $((a > 2))",
    'A=(\n x=1 # one\n "y z"\n w="[1, 2]"\n); A+=(v); E=(); show "${A[@]}" "${E[@]}" ${A[1]} ${#A[@]} "${A[*]}" "$@"',
    'A=(1 "2 3"); show ${A[@]+"${A[@]}"}; S=a; S+=" b"; show $S',
    "export A=1 B='2 3'; declare -a C=(4 5); A=9 show $A $B ${C[@]}; unset A; show ${A:-none}",
    'D=gpu\ncase "$D" in\n npu|xpu) show 1;;\n g*) show 2\n ;;\n *) exit 1;;\nesac',
    'N=2; if [ $N -gt 2 ]; then show 1; elif [ -z "$U" -a "$N" = 2 ]; then show 2; else show 3; fi',
    'M=Qwen3; if [[ $M == Qwen* && ! $M == "Q*" ]]; then show 1; fi; [ -n "$U" ] && show 2 || show 3',
    "for i in 1 2 3; do [ $i = 2 ] && continue; show $i; done; n=0; while ((n < 2)); do ((n++)); show $n; done",
    'f() { show "$@" $#; return; show no; }; f a "b c"; (A=1); show ${A:-0}; exit; show no',
    "A=$(echo x y); B=`false && echo a || echo b`; show $A $B 2>/dev/null",
    ": <<EOF\nshow no ' \nEOF\nset -- a b; shift; show $1; eval 'show c'",
    "n=0; until [ $n = 2 ]; do n=$((n + 1)); done; function f { for a; do show $a; done; }; f $n 'b c'",
    "! false && { show a; show b; } 2>&1\nfalse ||\n show c; case b in (a|b) show d; esac",
]
# Valid lines, a type of node in tree-sitter-bash's tree, and the text that it wrongly gives that node.
MISREAD_BY_TREE_SITTER = [
    ("ROOT=a; NAME=b; DIR=$ROOT/$NAME/logs; show $DIR", "command_name", "NAME/logs"),
    ("MODEL=a; LR=b; show name=$MODEL-$LR-grpo", "concatenation", "name=$MODEL-$"),
    ("show ${TOKENS:-$((1024 * 2))}", "command", "1024 * 2"),
    ("NODES=1 GPUS=8\nshow $GPUS", "command", "NODES=1 GPUS=8\nshow $GPUS"),
    ("show a 2>/dev/null b", "file_redirect", "2>/dev/null b"),
]


def commands_in_bash(script):
    show = """show() { printf '%s\\0' show "$@"; printf '\\n'; }\n"""
    printed = subprocess.run(["bash", "-fc", show + script], capture_output=True, text=True, env={}).stdout
    return [line.split("\0")[:-1] for line in printed.splitlines()]


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_expands_as_in_bash(script):
    assert commands_of(script) == commands_in_bash(script) != []


@pytest.mark.parametrize(("script", "node_type", "text"), MISREAD_BY_TREE_SITTER)
def test_our_parser_reads_what_tree_sitter_bash_silently_misreads(script, node_type, text):
    """This is why the parser is our own. Once none of these is misread, tree-sitter-bash can replace it."""
    assert commands_of(script) == commands_in_bash(script) != []

    bash = tree_sitter.Language(tree_sitter_bash.language())
    root = tree_sitter.Parser(bash).parse(f"{script}\n".encode()).root_node
    query = tree_sitter.Query(bash, f"({node_type}) @node")
    nodes = tree_sitter.QueryCursor(query).captures(root)["node"]
    assert not root.has_error
    assert text in [node.text.decode() for node in nodes]


@pytest.mark.parametrize(
    "script",
    [
        f"cd $(dirname $0) && {LAUNCH} a.b=1 $@ $MORE 2>&1 | tee $(date +%s).log",
        f'ray job submit --no-wait --working-dir "${{DIR:-$PWD}}" \\\n -- {LAUNCH} \\\n a.b=1',
        "source env.sh\nCUDA=0 nohup python -u -m recipe.dapo.main_dapo a.b=1 > log 2>&1 &",
        f'exec > >(tee log)\n[ -f x ] || exit 1\nsrun --nodes=1 bash -c "{LAUNCH} a.b=1"',
        f"if python3 -c 'import torch_npu'; then N=2; else N=1; fi\n{LAUNCH} a.b=$N",
        "a.b=1",
        "  'a.b=2' \\\n  ++a.b=1 c.d=3 \\\n ~c.d # why\n $@",
    ],
)
def test_the_overrides_are_found_in_any_kind_of_launch(script):
    assert verl_settings(script) == {"a.b": 1}


def test_values_are_read_as_hydra_reads_them():
    listed = """a.b=1e-6 a.c="['x', 'y']" a.d='7'\na.e={k:True,l:[1, 2]}\na.f=two words\na.g=$HOME/x a.h=NULL"""
    assert list(verl_settings(listed).values()) == [1e-6, ["x", "y"], 7, True, [1, 2], "two words", "~/x", None]


@pytest.mark.parametrize(
    "lines",
    [
        "N=$(nproc || echo 8)",
        "N=$((`nproc` * 2))",
        "N=$USER",
        "cd /data; N=$PWD",
        "N=1; if [ -d /data ]; then N=2; fi",
        "N=1; which a && N=2",
        "N=1; case $(hostname) in a*) N=2;; esac",
    ],
)
def test_what_only_running_would_tell_is_unknown(lines, monkeypatch):
    monkeypatch.setenv("USER", "me")
    assert mark_in(verl_settings(f"{lines}\n{LAUNCH} a.b=$N")["a.b"])


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("while true; do A=1; done", "loops or grows"),
        ("A=x; while :; do A=$A$A; done", "loops or grows"),
        ("A=(x); while :; do A+=(${A[@]}); done", "loops or grows"),
        ("A=$((9**9**9))", "too large"),
        ("A=$((1/0))", "divides by zero"),
        ("A=1\nB='open", "line 2: expected a closing '"),
        ("if true; then A=1", "expected elif or else or fi"),
        ("A=1\nfi", "line 2"),
        (f"exit 1\n{LAUNCH} a.b=1", "nor a script that reaches"),
        (f"for n in 1 2; do {LAUNCH} a.b=$n; done", "2 runs"),
        (f"{LAUNCH} a.b=1 \\\n # a.c=2 \\\n a.d=3", "a.d is not part of the launch"),
        (f"{LAUNCH} $(cat more)", "cat more"),
        ("python3 -m recipe.prime.main_prime a.b=1", "recipe.prime.main_prime"),
    ],
)
def test_a_script_that_cannot_be_followed_is_refused(script, message):
    with pytest.raises(InputError, match=message):
        verl_settings(script)
