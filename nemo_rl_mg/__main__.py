from nemo_rl_mg.cli import main

if __name__ == "__main__":
    main()
