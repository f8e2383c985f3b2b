from convert_cli.cli.main import run

run()
