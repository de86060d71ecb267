"""Dynamic networks of every shape: named hazards, and random ones."""

import numpy as np

CHAIN = "hidden Z : 1..3; Z[1] ~ Cat(pi); Z[t] ~ Cat(A[Z[t-1]]);"
SWITCH = "hidden Z : 1..2; Z[1] ~ Cat(pi); Z[t] ~ Cat(A[Z[t-1]]);"
LEVEL = "hidden X; X[1] ~ N(m, p); X[t] ~ N(c + a·X[t-1], q);"

MODELS = {
    "hmm": CHAIN + "Y : real[2]; Y[t] ~ N(mu[Z[t]], S[Z[t]])",
    "hmm-of-symbols": CHAIN + "O : 1..4; P : 1..2; O[t] ~ Cat(B[Z[t]]); P[t] ~ Bernoulli(p[Z[t], O[t]])",
    "hmm-of-mixtures": CHAIN + "hidden M : 1..2; M[t] ~ Cat(w[Z[t]]); Y[t] ~ N(mu[Z[t], M[t]], v[M[t]])",
    "hmm-of-factors": SWITCH + "hidden F; Y : real[2]; F[t] ~ N(m[Z[t]], 1); Y[t] ~ N(W[Z[t]]·F[t], S); diag S",
    "second-order": "hidden Z : 1..2; Z[1..2] ~ Cat(pi); Z[t] ~ Cat(A[Z[t-2], Z[t-1]]); Y[t] ~ N(mu[Z[t]], v)",
    "lag-two-only": "Z : 1..2; Z[1..2] ~ Cat(pi); Z[t] ~ Cat(A[Z[t-2]]); Y[t] ~ N(mu[Z[t]], v)",
    "lagged-emission": CHAIN + "Y[1] ~ N(0, 1); Y[t] ~ N(mu[Z[t]] + nu[Z[t-1]], v)",
    "factorial": CHAIN + "hidden W : 1..2; W[1] ~ Cat(r); W[t] ~ Cat(B[W[t-1]]); Y[t] ~ N(a[Z[t]] + b[W[t]], v)",
    "coupled": "hidden Z : 1..3; hidden W : 1..2; Z[1] ~ Cat(pi); W[1] ~ Cat(r); Z[t] ~ Cat(A[W[t-1], Z[t-1]]);"
    "W[t] ~ Cat(B[Z[t], W[t-1]]); Y[t] ~ N(mu[W[t]], v)",
    "input-output": "input U; input K : 1..2; hidden Z : 1..3; Z[1] ~ Cat(pi);"
    "Z[t] ~ Cat(softmax(b[Z[t-1]] + V·U[t-1])); Y[t] ~ N(mu[Z[t], K[t]] + w·log(U[t]), v·U[t])",
    "guarded": "input K : {a, b}; hidden Z : {on, off}; Z[1] ~ Cat(pi); Z[t] | K[t] = a ~ Cat(A[Z[t-1]]);"
    "Z[t] | otherwise ~ Cat(r); Y[t] | Z[t] = on ~ N(m, v); Y[t] | Z[t] = off ~ N(g·t, w)",
    "classes-of-chains": "hidden C : 1..2; hidden Z : 1..3; C ~ Cat(w); Z[1] ~ Cat(pi[C]);"
    "Z[t] ~ Cat(A[C, Z[t-1]]); Y[t] ~ N(mu[Z[t]], v)",
    "seen-class": CHAIN + "C : 1..2; C ~ Cat(w); G ~ N(g[C], 1); O : 1..2; O[t] ~ Cat(B[C, Z[t]])",
    "first-state-remembered": CHAIN + "Y[t] ~ N(mu[Z[t]] + nu[Z[1]], v)",
    "level": LEVEL + "Y[t] ~ N(X[t], r)",
    "vectors": "hidden X : real[3]; Y : real[2]; X[1] ~ N(m, P); X[t] ~ N(c + A·X[t-1], Q); Y[t] ~ N(b + C·X[t], R)",
    "no-observation-noise": "hidden X : real[2]; X[1] ~ N(m, 1); X[t] ~ N(A·X[t-1], Q); Y[t] ~ N(X.1[t] + 2·X.2[t], 0)",
    "singular-noise": "hidden X : real[2]; X[1] ~ N(m, 1); X[t] ~ N(A·X[t-1], [[1, 2], [2, 4]]); Y[t] ~ N(X.1[t], r)",
    "seasons": LEVEL + "hidden s; s[1..2] ~ N(0, 1); s[t] ~ N(-sum(s[t-2..t-1]), 0); Y[t] ~ N(X[t] + s[t], r)",
    "autoregression": "Y[1] ~ N(m, p); Y[2] ~ N(w·Y[1], p); Y[t] ~ N(c + a·Y[t-1] + b·Y[t-2], v)",
    "moving-average": "hidden e; e[t] ~ N(0, v); Y[1] ~ N(e[1], 1); Y[t] ~ N(0.5·Y[t-1] + e[t] + 2·e[t-1], 0)",
    "drifting-slope": LEVEL + "input U, D; Y[t] ~ N(X[t]·U[t] + g·t, r·D[t])",
    "seen-regimes": "K : 1..2; K[1] ~ Cat(pi); K[t] ~ Cat(T[K[t-1]]); hidden X; X[1] ~ N(0, 1);"
    "X[t] ~ N(a[K[t]]·X[t-1], q[K[t]]); Y[t] ~ N(X[t], r)",
    "random-intercept": LEVEL + "hidden B; G ~ N(g, h); B ~ N(w·G, u); Y[t] ~ N(X[t] + B, r)",
    "second-value-remembered": LEVEL + "Y[1..2] ~ N(X[t], r); Y[t] ~ N(X[t] - w·X[2], r)",
    "independent-parts": CHAIN + LEVEL + "Y[t] ~ N(mu[Z[t]], v); V[t] ~ N(X[t], r); W[t] ~ N(0, u)",
    "switching-level": SWITCH + "hidden X; X[1] ~ N(m, 1); X[t] ~ N(c[Z[t]] + a·X[t-1], q[Z[t]]); Y[t] ~ N(X[t], r)",
    "switching-autoregression": SWITCH + "Y[1] ~ N(0, 1); Y[t] ~ N(mu[Z[t]] + w[Z[t]]·Y[t-1], v[Z[t]])",
    "outliers": LEVEL + "hidden O : 1..2; O[t] ~ Bernoulli(e); Y[t] ~ N(X[t], r[O[t]])",
    "classes-of-filters": "hidden C : 1..3; hidden X; C ~ Cat(w); X[1] ~ N(0, 1); X[t] ~ N(a[C]·X[t-1], q[C]);"
    "Y[t] ~ N(X[t], r)",
    "dry-days": "hidden Z : {dry, wet}; Z[1] ~ Cat(pi); Z[t] ~ Cat(A[Z[t-1]]); Y[t] | Z[t] = dry ~ N(0, 0);"
    "Y[t] | Z[t] = wet ~ N(m, v)",
    "sticky-price": "hidden Z : {held, moved}; Z[1] ~ Cat(pi); Z[t] ~ Cat(A[Z[t-1]]); Y[1] ~ N(0, 1);"
    "Y[t] | Z[t] = held ~ N(Y[t-1], 0); Y[t] | Z[t] = moved ~ N(Y[t-1], v)",
}
SWITCHING = "switching-level", "outliers"  # whose histories double at every step


def random_text(rng: np.random.Generator) -> str:
    """Up to four variables, each with random parents at lags up to 2. The last is seen."""
    count = rng.integers(2, 5)
    discrete, static = rng.random(count) < rng.choice([0, 0.5, 1]), rng.random(count) < 0.2
    static[-1], lines = False, []
    if not discrete.all():
        discrete[np.flatnonzero(discrete)[2:]] = False  # so that the unrolled network stays small

    def use(parent, lag):
        return f"V{parent}" + ("" if static[parent] else f"[t-{lag}]" if lag else "[t]")

    def line(child, label, most_lag):
        options = [(p, lag) for p in range(count) for lag in range(most_lag + 1) if lag or p < child]
        options = [(p, lag) for p, lag in options if (static[p] and not lag) or not (static[p] or static[child])]
        parents = [(p, lag) for p, lag in options if rng.random() < 0.4 and (discrete[p] or not discrete[child])][:3]
        indexes = ", ".join(use(p, lag) for p, lag in parents if discrete[p])
        tag, indexes = f"{child}_{most_lag}", f"[{indexes}]" if indexes else ""
        if discrete[child]:
            return f"V{child}{label} ~ Cat(T{tag}{indexes})"
        terms = [f"w{tag}_{p}_{lag}{indexes}·{use(p, lag)}" for p, lag in parents if not discrete[p]]
        return f"V{child}{label} ~ N({' + '.join([f'mu{tag}{indexes}', *terms])}, S{tag}{indexes})"

    for child in range(count):
        domain = "1..2" if discrete[child] else rng.choice(["real", "real[2]"])
        lines.append("hidden " * int(child < count - 1 and rng.random() < 0.6) + f"V{child} : {domain}")
        labels = [""] if static[child] else ["[1]", "[2]", "[t]"]
        for lag, label in enumerate(labels):
            text = line(child, label, lag)
            lines.append(text if label == "[t]" else text.replace("[t]", label).replace("[t-1]", "[1]"))
    return ";".join(lines)
