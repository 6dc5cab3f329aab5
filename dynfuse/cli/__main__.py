from dynfuse.cli import main

main(prog_name="dynfuse")
