from fusedtp.tools import make_parser

if __name__ == "__main__":
    options = make_parser().parse_args()
    try:
        options.command(options)
    except KeyboardInterrupt:
        raise SystemExit(130) from None
