"""What each loan in a table really costs.

flexiq-mp csv examples/loans.py:schedule examples/loans.csv -o -
"""

from decimal import ROUND_HALF_UP, Decimal


def cents(amount):
    return amount.quantize(Decimal("0.01"), ROUND_HALF_UP)


def level_payment(principal, rate, months):
    return cents(principal * rate / (1 - (1 + rate) ** -months) if rate else principal / months)


def payments(balance, rate, months, monthly):
    """Each month's payment. The last one settles what rounding has left."""
    for month in range(1, months + 1):
        balance += cents(balance * rate)
        paid = balance if month == months else min(monthly, balance)
        balance -= paid
        yield paid
        if not balance:
            return


def yearly_cost(received, paid):
    """The effective yearly rate at which the payments are worth what was received."""
    low, high = 0.0, 1.0
    while high - low > 1e-12:
        rate = (low + high) / 2
        worth = sum(float(amount) / (1 + rate) ** month for month, amount in enumerate(paid, 1))
        low, high = (rate, high) if worth > received else (low, rate)
    return (1 + low) ** 12 - 1


def schedule(row):
    principal, fee = Decimal(row["principal"]), Decimal(row["fee"] or 0)
    rate, months = Decimal(row["rate_percent"]) / 1200, int(row["months"])
    monthly = level_payment(principal, rate, months) + Decimal(row["extra_monthly"] or 0)
    paid = list(payments(principal, rate, months, monthly))
    return {
        "loan": row["loan"],
        "monthly": monthly,
        "months": len(paid),
        "interest": sum(paid) - principal,
        "effective_percent": f"{100 * yearly_cost(principal - fee, paid):.2f}",
    }
