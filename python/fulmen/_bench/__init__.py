"""The benchmark behind `fulmen bench`.

A script can time a contender of its own by the same method:

    from fulmen._bench.command import main
    from fulmen._bench.contenders import Contender

    class Mine(Contender):
        name = "mine"

        def forward(self, case, mask):
            return lambda: my_attention(case.q, case.k, case.v, case.workload.causal)

    main(["causal-*", "--peers", "cudnn"], [Mine()])
"""
