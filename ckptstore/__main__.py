from ckptstore.cli import main

main(prog_name="ckpt")
