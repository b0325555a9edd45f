from tpukit._cli import main

main()
