"""Corrections of posterior draws by the forward model, which both routes share."""
