from nn.cli import main

main()
