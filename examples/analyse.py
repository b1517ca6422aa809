import czsl_bench

experiments = czsl_bench.run(["compcos"], "shapes", seeds=3)  # trains only the missing seeds
print(experiments[["method", "n", "test_auc@1", "test_auc@1_std"]])

seeds = czsl_bench.load_results("runs", dataset="shapes", per_seed=True)
print(seeds[["method", "seed", "test_auc@1"]])

model = czsl_bench.load("compcos", "shapes", seed=0)
test = model.embed("test")
print(test.vectors.shape, test.attr[:3])
print(model.scores("test").figures()["auc@1"])
