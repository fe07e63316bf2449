from scr_sglang.launch import main

main()
