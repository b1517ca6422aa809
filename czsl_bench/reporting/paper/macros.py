"""The TeX code at the top of numbers.tex."""

MACROS = r"""% \result{ROW}{DATASET}{COLUMN} gives the mean, and \resultstd gives its standard deviation.
% \resultdiff{ROW}{OTHER ROW}{DATASET}{COLUMN} gives the first mean less the second.
\newcommand*\result{\czsl@get{mean}}
\newcommand*\resultstd{\czsl@get{standard deviation}}
\newcommand*\resultdiff[4]{%
  \ifcsname czsl:\detokenize{number|#1|#3|#4}\endcsname
    \ifcsname czsl:\detokenize{number|#2|#3|#4}\endcsname
      \czsl@signed{\numexpr\czsl@get{number}{#1}{#3}{#4}-\czsl@get{number}{#2}{#3}{#4}\relax}%
    \else\czsl@refuse{number}{#2}{#3}{#4}\fi
  \else\czsl@refuse{number}{#1}{#3}{#4}\fi}
\def\czsl@signed#1{\ifnum#1<0 \ensuremath{-}\czsl@tenths{\numexpr0-#1\relax}\else\czsl@tenths{#1}\fi}
\def\czsl@tenths#1{\the\numexpr(#1+5)/10-1\relax.\the\numexpr#1-10*((#1+5)/10-1)\relax}
\def\czsl@get#1#2#3#4{%
  \ifcsname czsl:\detokenize{#1|#2|#3|#4}\endcsname
    \csname czsl:\detokenize{#1|#2|#3|#4}\endcsname
  \else\czsl@refuse{#1}{#2}{#3}{#4}\fi}
\def\czsl@refuse#1#2#3#4{%
  \ifcsname czsl:\detokenize{#2}\endcsname
    \ifcsname czsl:\detokenize{#2|#3}\endcsname
      \czsl@error{There is no #1 of `\detokenize{#4}' for `\detokenize{#2}' on `\detokenize{#3}'}%
    \else\czsl@error{There is no dataset `\detokenize{#3}' for `\detokenize{#2}'}\fi
  \else\czsl@error{There is no row `\detokenize{#2}'}\fi}
\protected\def\czsl@error#1{\PackageError{czsl-bench}{#1}{The lines of numbers.tex list all results.}\textbf{??}}
\def\czsl@set#1#2{\if\relax\detokenize{#2}\relax\else\expandafter\gdef\csname czsl:\detokenize{#1}\endcsname{#2}\fi}
% Each line below has a row, a dataset, a column, the mean, its standard deviation, and the mean in tenths.
\def\czsl@define#1#2#3#4#5#6{%
  \czsl@set{#1}{known}\czsl@set{#1|#2}{known}\czsl@set{mean|#1|#2|#3}{#4}%
  \czsl@set{standard deviation|#1|#2|#3}{#5}\czsl@set{number|#1|#2|#3}{#6}}
"""
