"""The math reward, on answers as they are written. Each case is a response, the reference and the right reward."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from nemo_rl_mg.rewards import math_reward
from nemo_rl_mg.rewards.math import grade


def wrong_among(*cases):
    return [(*case, grade(*case[:2]).extracted) for case in cases if math_reward(*case[:2]) != case[2]]


def boxed(*cases):
    return [(rf"So we get $\boxed{{{given}}}$.", answer, reward) for given, answer, reward in cases]


@pytest.mark.parametrize(
    ("response", "answer", "reward"),
    [
        (r"So 3, and \boxed{42}. In 2 steps.", "42", 1),
        (r"\boxed{41} No: \boxed{\frac{1}{2}}", "0.5", 1),
        (r"\boxed{2\sqrt{2}}", r"\sqrt{8}", 1),
        (r"\boxed{(1, 2)}", "(2,1)", 0),
        (r"\boxed{x = 5}", "5", 1),
        (r"\boxed{5\text{ cm}}", "5", 1),
        ("First 7.\nAnswer: 42\nThat took 3 steps", "42", 1),
        ("**Final Answer:** $1,234.50", "1234.5", 1),
        (r"Answer: $\frac{3}{4}$", "3/4", 1),
        ("Answer: 18 dollars a day.", 18, 1),
        ("Answer: 41 or 42", "42", 0),
        ("Answer: B", "B", 1),
        ("6 * 7\n#### 42", "Six sevens.\n#### 42", 1),
        ("#### Step 1\nIt comes to 42.", "42", 1),
        ("It is 7.", "007", 1),
        ("That makes 1.5", "1.50", 1),
        ("10 - 13 = -3", "-3", 1),
        ("10 - 13 = -3", "3", 0),
        ("pages 10-13", "13", 1),
        ("1000001", "1000000", 0),
        ("0.0000001", "0", 0),
        ("42, or maybe 43", "42", 0),
        (r"The root is $\sqrt{2}$.", r"\sqrt2", 1),
        (r"<think>\boxed{42}</think> I don't know", "42", 0),
        (r"\boxed{41}</think> 42", "42", 1),
        (r"<think>\boxed{42}", "42", 0),
        (r"\boxed{42", "41", 0),
        ("3", ["2", "3"], 1),
        ("", "0", 0),
        ("1/0", "0", 0),
        ("9" * 10_000, "9", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_math_reward_reads_the_final_answer(response, answer, reward):
    assert math_reward(response, answer) == reward


def test_the_math_reward_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(math_reward, r"\boxed{\frac{2}{4}}", "0.5").result() == 1


def test_the_math_reward_runs_no_text_as_code(tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    for form in ("{}", "Answer: {}", r"\boxed{{{}}}", r"\boxed{{\text{{{}}}}}", r"\boxed{{\{{1, {}\}}}}", "#### 1+{}"):
        assert math_reward(form.format(code), r"\pi") == 0
    assert not (tmp_path / "ran").exists()


def test_a_choice_is_its_letter_and_a_word_is_no_product():
    cases = boxed(
        (r"\textbf{(D)}\ 40", "D", 1),
        ("D", r"\textbf{(D)}\ 40", 1),
        ("40", r"\textbf{(D)}\ 40", 1),
        (r"\textbf{(D) }40", "40", 1),
        (r"\textbf{(C)}\ 40", "D", 0),
        (r"\text{D}", "(D)", 1),
        ("d", "D", 1),
        ("D. Paris", "D", 1),
        ("(A) or (B)", "A", 0),
        ("A, B", "A", 0),
        ("(A) 1 (B) 2", "A", 0),
        ("ABCD", "A", 0),
        ("C, A", "A, C", 1),
        ("CAB", "ABC", 0),
        ("A, B, D", "ABD", 1),
        ("A, B", "ABD", 0),
        (r"\text{Yes}", "yes", 1),
        ("on", "no", 0),
        ("listen", "silent", 0),
        ("yx", "xy", 1),
        (r"\text{east}", r"\text{East}", 1),
        (r"\text{yes or no}", "yes", 0),
        ("true", True, 1),
    )
    assert not wrong_among(
        *cases,
        ("Answer: D) 40", "D", 1),
        ("The answer is (B).", "B", 1),
        ("The answer is B because 3 is odd.", "B", 1),
        ("The correct option is **C**.", "C", 1),
        ("Take 5. " + "It follows. " * 200 + "So it is (B).", "B", 1),
        ("A cat has four legs.", "A", 0),
        ("It is (A) or (B).", "B", 0),
        ("Answer: A or B", "A", 0),
        ("Answer: I don't know", "I", 0),
        ("The answer is yes.", "Yes", 1),
        ("Answer: No, it is odd.", "No", 1),
        ("Answer: yes, or no", "yes", 0),
    )


def test_a_percentage_is_its_number_or_its_decimal():
    cases = boxed(
        ("0.35", r"35\%", 1),
        ("35", r"35\%", 1),
        (r"25\%", "0.25", 1),
        (r"25\%", "25", 1),
        (r"25 \text{ percent}", r"\frac{1}{4}", 1),
        (r"33\frac{1}{3}\%", r"\frac13", 1),
        (r"0.35\%", r"35\%", 0),
        ("3500", r"35\%", 0),
        ("0.25", "25", 0),
    )
    assert not wrong_among(*cases, ("The share is 25%.", "0.25", 1), ("#### 12.5 %", 0.125, 1))


def test_an_answer_of_several_parts_needs_them_all():
    worked = r"The roots are $\boxed{3}$ and $\boxed{8}$."
    cases = boxed(
        ("8", worked, 0),
        ("3, 8", worked, 1),
        (r"8 \text{ and } 3", worked, 1),
        (r"x = 3 \text{ or } x = 8", worked, 1),
        ("3, 8, 9", worked, 0),
        ("3, 3", worked, 0),
        (r"\pm 2", "2, -2", 1),
        (r"\pm 2", "2", 0),
        (r"1 \pm \sqrt{2}", r"1-\sqrt2, 1+\sqrt2", 1),
        (r"\{2, 1\}", r"\{1,2\}", 1),
        ("(1,2), (3,4)", "(3,4),(1,2)", 1),
        ("x = 1, y = 2", "(1, 2)", 1),
        ("y = 1, x = 2", "(1, 2)", 0),
        ("y = 2, x = 1", "x=1, y=2", 1),
        ("y = 1, x = 2", "x=1, y=2", 0),
        ("(100,200)", "(100, 200)", 1),
        ("[1, 2)", "[1,2]", 0),
        (r"(-\infty, 3]", r"\left(-\infty,3\right]", 1),
        ("12", "1, 2", 0),
    )
    assert not wrong_among(
        *cases,
        (worked, "8, 3", 1),
        (r"First \boxed{3}. The other root is \boxed{8}.", worked, 1),
        ("The roots are 3 and 8.", worked, 1),
        (r"\boxed{8}", r"It is \boxed{8}. Again, \boxed{8}.", 1),
    )


def test_a_hedge_earns_nothing():
    hedges = [
        r"\boxed{8 \text{ or maybe 6 or 7}}",
        r"\boxed{8 \text{ (or 7)}}",
        r"\boxed{8 \text{ or seven}}",
        r"\boxed{8 \text{ apples or more}}",
        r"\boxed{7, 8}",
        r"\boxed{7 = 8}",
        r"\boxed{1/2 = 8}",
        r"\boxed{7 \approx 8}",
        r"\boxed{7 \quad 8}",
        r"\boxed{2 \quad 4}",
        r"\boxed{3\ 5}",
        r"\boxed{\text{not } 8}",
        r"\boxed{x \ne 8}",
        r"\boxed{x \le 8}",
        r"\boxed{7} or \boxed{8}",
        r"$\boxed{7}$, $\boxed{8}$",
        r"\boxed{8} or 7",
        "Answer: 8 or 7",
        "Answer: 8 (or maybe 7)",
        "Answer: 7, 8, 9",
        "Answer: 8 9 10",
        "Answer: either 7 or 8",
        "Answer: between 7 and 8",
        "<answer>7 or 8</answer>",
        "#### 8 or 9",
        "It is 7 or 8.",
        "It is **8** or 7.",
        "It is not 8.",
        "It is less than 8.",
        "Answer: more than $8$",
        "<answer>Fewer than 8</answer>",
        "The answer is 7. Or maybe the answer is 8.",
        "Answer: 8. Or 7.",
        "Answer: 8\nor 7",
        "#### 7 or #### 8",
        "<answer>7</answer> or <answer>8</answer>",
        r"Answer: \boxed{7} or Answer: \boxed{8}",
        r"It is \boxed{7}. Or perhaps it is \boxed{8}.",
        '{"answer": "7 or 8"}',
    ]
    assert not wrong_among(*[(hedge, "8", 0) for hedge in hedges])
    assert not wrong_among(*boxed((r"\frac12 \text{ or } 0.5", "1/2", 1)), (r"\boxed{7}. No, wait: \boxed{8}", "8", 1))


def test_a_bound_that_is_reached_is_an_answer():
    assert not wrong_among(("She needs at least 8 buses.", "8", 1), ("He can buy no more than 8.", "8", 1))


def test_an_answer_needs_no_box():
    assert not wrong_among(
        (r"It is $\frac{1}{4}$.", "4", 0),
        (r"It is $\frac{1}{4}$.", "0.25", 1),
        (r"It is \frac{1}{4}.", "4", 0),
        (r"It is \(\sqrt{2}\).", "2", 0),
        ("It is 2^10.", "10", 0),
        ("It is 2^10.", "1024", 1),
        ("It is √2", "2", 0),
        ("It is 5!", "5", 1),
        ("It is 2 1/2 cups.", "2.5", 1),
        ("We meet at 4:30.", "30", 0),
        ("We meet at 4:30.", "4:30", 1),
        (r"<answer>\frac{1}{4}</answer>", r"\frac{1}{4}", 1),
        ("<answer>\n42\n</answer> in 3 steps", "42", 1),
        ("<answer>\nFirst 6.\nSo it is 42.\n</answer>", "42", 1),
        ("**Answer:** 61 pupils (out of 200)", "61", 1),
        ("**Answer:** 61 pupils (out of 200)", "200", 0),
        ("There are **61 pupils** in 3 classes.", "61", 1),
        ("We have **6** * 7 = 42.", "42", 1),
        ("Odd.\n#### yes", "It is odd.\n#### yes", 1),
        ("Answer: 2 hours 30 minutes", "2", 0),
        ("Answer: 6 * 7 = 42", "42", 1),
        ("The answer is 42. I checked it 2 times.", "42", 1),
        ("Final answer:\n\n$$\nx^2 + 1\n$$", "1 + x^2", 1),
        ("Final Answer: The final answer is $42$. I hope it is correct.", "42", 1),
        ("To find the answer: add them.\n40 + 2 = 42", "42", 1),
        ("She pays $5 and then $13.", "13", 1),
        ("So $x = 3$ and the area is $12$ cm^2.", "12", 1),
        ("So \\[ x = \\frac{6}{4} \\]", "1.5", 1),
        ("It falls to −3 degrees.", "-3", 1),
        ("答案是 42。", "42", 1),
        ("42 " + "and so on " * 1000, "42", 1),
        (r"Put it in \boxed{}. It is 42.", "42", 1),
        (r"\boxed 42", "42", 1),
    )


@pytest.mark.parametrize(
    ("written", "answer", "its_last_number"),
    [
        ("(1, 2)", "(1,2)", "2"),
        ("x > 3", "x>3", "3"),
        ("3 + 4i", "4i+3", "4"),
        ("y = 2x + 1", "y=1+2x", "1"),
        ("x^2 + 1", "1+x^2", "1"),
        (r"\sqrt{2} + 1", r"1+\sqrt2", "1"),
        ("1 / 4", "0.25", "4"),
        ("10 500", "10500", "500"),
        ("1{,}200", "1200", "200"),
        ("1,5", "1.5", "5"),
        ("negative 5", "-5", "5"),
        ("5万", "50000", "5"),
    ],
)
def test_a_value_in_prose_is_read_whole(written, answer, its_last_number):
    response = f"After 7 steps we find {written}."
    assert not wrong_among((response, answer, 1), (response, its_last_number, 0))


def test_an_answer_may_be_under_a_heading_or_in_json():
    assert not wrong_among(
        ("### Final Answer\n\n72 clips in 2 months", "72", 1),
        ("Answer = 42 pens in 3 boxes", "42", 1),
        ('{"answer": 42, "confidence": 0.9}', "42", 1),
        ('{"answer": 42, "confidence": 0.9}', "0.9", 0),
        (r'{"answer": "\\frac{1}{4}"}', "0.25", 1),
        ("No, 9 is not prime.", "no", 1),
        ("No, or rather yes.", "no", 0),
        ("So we have y=2x+1.", "y = 1 + 2x", 1),
    )


def test_a_unit_may_be_left_out_but_not_changed():
    assert not wrong_among(
        *boxed(
            (r"5 \text{ cm}", r"5\text{ centimeters}", 1),
            ("5", r"5\,\mathrm{cm}^2", 1),
            (r"5 \text{ square cm}", r"5\text{ cm}^2", 1),
            (r"5 \text{ m}", "5 cm", 0),
            (r"5 \text{ cm}", "5 cm^2", 0),
            (r"5 \text{ dollars}", "5 cents", 0),
            (r"60 \text{ km/h}", "60", 1),
            (r"9.8 \, \text{m/s}^2", "9.8", 1),
            (r"12\,\text{N}", "12", 1),
            (r"12 \text{ kJ/mol}", "12", 1),
            (r"12\text{ J}", r"12\text{ N}", 0),
            (r"12\,\Omega", "12", 1),
            (r"25^\circ\text{C}", "25", 1),
            (r"\$1{,}234.50", "1234.5", 1),
            (r"-\$5", "-5", 1),
            (r"90^\circ", "90", 1),
            (r"3^{\text{rd}}", "3", 1),
            (r"2\pi \text{ cm}", r"2\pi", 1),
            (r"5 \text{ million}", "5", 0),
            (r"1.5 \text{ million dollars}", "1,500,000", 1),
            (r"5 \text{ thousandths}", "5", 0),
            (r"3 \text{ cats and dogs}", "3", 1),
            (r"\text{The answer is } 5", "5", 1),
            ("5x", "5", 0),
            ("5 m", "5", 1),
            (r"\pi r^2", r"\pi r^2 h", 0),
            (r"h \pi r^2", r"\pi r^2 h", 1),
            ("2 + 3i", "5", 0),
            (r"5\pi", "5", 0),
            (r"4:30 \text{ p.m.}", r"4:30 \text{ a.m.}", 0),
            (r"101_2", r"101_{2}", 1),
            (r"101_2", r"101_3", 0),
        )
    )


def test_numbers_are_exact_however_large_or_small():
    assert not wrong_among(
        *boxed(
            ("10^{-20}", "10^{-21}", 0),
            ("10^{-20}", "0", 0),
            (r"\frac{1}{2^{99}}", r"\frac{1}{2^{98}}", 0),
            (r"\frac{1}{2004!}", r"\frac{1}{2006!}", 0),
            (r"1.6 \times 10^{-19}", 1.6e-19, 1),
            (r"1.7 \times 10^{-19}", 1.6e-19, 0),
            (r"6.02 \cdot 10^{23}", "602000000000000000000000", 1),
            ("2^{2000} - 1", "2^{2000}", 0),
            ("4^{1000}", "2^{2000}", 1),
            ("12345678901234567890", "12345678901234567891", 0),
            ("0.3333333", "1/3", 1),
            ("0.33", "1/3", 0),
            (r"0.\overline{3}", "1/3", 1),
            ("1.414214", r"\sqrt2", 1),
            ("3.14", r"\pi", 0),
            ("0.3", 0.1 + 0.2, 1),
            ("42", 42.0, 1),
            (r"-1\frac{1}{2}", "-1.5", 1),
            (r"10\,000", "10000", 1),
            (r"10,\!000", "10000", 1),
            ("125", "0,125", 0),
            ("0.125", "0,125", 1),
            ("3,5", "3.5", 1),
            ("3{,}5", "3.5", 1),
            ("35", "3,5", 0),
            ("1,125", "1125", 1),
            ("½", "0.5", 1),
        )
    )


def test_formulas_and_equations_are_compared_by_value():
    assert not wrong_among(
        *boxed(
            ("(x+1)^2", "x^2+2x+1", 1),
            ("(x+1)^2", "x^2+1", 0),
            ("|x|", "x", 0),
            (r"\frac{n(n+1)}{2}", r"\frac{n^2+n}{2}", 1),
            (r"\frac{\sqrt2}{2}", r"\frac{1}{\sqrt{2}}", 1),
            (r"\sin^2 x + \cos^2 x", "1", 1),
            (r"\ln 8", r"3\ln 2", 1),
            (r"e^{2}", "e^2", 1),
            ("3i + 2", "2+3i", 1),
            (r"\frac{1}{i}", "-i", 1),
            (r"\binom{5}{2}", "10", 1),
            (r"\frac{\pi}{2}", r"\pi/2", 1),
            (r"+\infty", r"\infty", 1),
            (r"-\infty", r"\infty", 0),
            ("5", "x = 5", 1),
            ("y = 5", "x = 5", 0),
            ("2x = 10", "x = 5", 0),
            ("2x + 1 = 5", "5", 0),
            ("x^2 - 4x = 0", "0", 0),
            ("2a + b = 5", "5", 1),
            ("2 + 3 = 5", "5", 1),
            ("1 + f(x)", "f(x)+1", 1),
            ("1 + g(x)", "f(x)+1", 0),
            (r"\sqrt[3]{-8}", "-2", 1),
            (r"2\cos 70^{\circ}", r"2\sin 20^\circ", 1),
            (r"{11 \over 36}", "11/36", 1),
            (r"\langle 1, 2, 3 \rangle", "(1,2,3)", 1),
            ("2 + 3", "5", 0),
            (r"x = \sqrt{2} \approx 1.41", r"\sqrt2", 1),
            ("2x - y + 1 = 0", "y = 2x + 1", 1),
            ("y = 2x - 1", "y = 2x + 1", 0),
            ("0", "x + y - 1 = 0", 0),
            ("x = x", "y = 2x + 1", 0),
            ("f(x) = 1 + x", "f(x)=x+1", 1),
            ("3 < x", "x > 3", 1),
            (r"x \ge 3", "x > 3", 0),
            (r"1 < x \le 2", "(1, 2]", 1),
            (r"x \in (1, 2]", "(1, 2]", 1),
            (r"(3, \infty) \cup (-\infty, 1)", r"(-\infty,1)\cup(3,\infty)", 1),
            (r"\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}", 1),
            (r"\begin{pmatrix} 2 \\ 1 \end{pmatrix}", r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", 0),
            (r"\int_0^1 2x dx", "1", 0),
            ("3:4", "3/4", 1),
            (r"x < 1 \text{ or } x > 3", r"(-\infty,1)\cup(3,\infty)", 1),
            ("(1, 2^{10})", "1 < x < 1024", 1),
            ("x < 1", r"(-\infty,1)\cup(3,\infty)", 0),
            ("(-1, 0)", r"\begin{pmatrix} -1 \\ 0 \end{pmatrix}", 1),
            (r"\begin{cases} x = 1 \\ y = 2 \end{cases}", "y=2, x=1", 1),
            (r"\sqrt{3} s", r"s\sqrt3", 1),
            (r"\frac{1}{2} mg", r"\frac{mg}{2}", 1),
            ("2R", "2r", 0),
            (r"\color{red}{5}", "5", 1),
            (r"\varnothing", r"\emptyset", 1),
        )
    )


@pytest.mark.parametrize("markers", ["<think> </think>", "[THINK] [/THINK]", "<seed:think> </seed:think>"])
def test_thinking_does_not_count(markers):
    opening, closing = markers.split()
    assert not wrong_among(
        (rf"{opening}\boxed{{17}}", "17", 0),
        (rf"{opening}\boxed{{17}}{closing}No idea.", "17", 0),
        (rf"{opening}\boxed{{16}}{closing}17", "17", 1),
    )


def test_the_extracted_answer_is_as_the_response_wrote_it():
    assert grade(r"So \boxed{\dfrac{1}{2}}.", "0.5") == (1, r"\dfrac{1}{2}")
    assert grade("It is 41.", ["42", "43"]) == (0, "41")
    assert grade("I give up.", "42") == (0, None)
