from ._ui.cli import main

main(prog_name="ulpscope")
