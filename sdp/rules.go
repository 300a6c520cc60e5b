package sdp

import (
	"cmp"
	"errors"
	"log/slog"
	"net/netip"

	"github.com/sdpnet/sdpnet/internal/settings"
)

// applyRules lets SDP_RULES choose the transports, now that the address is known. Only the first
// call has an effect.
func (sc *scope) applyRules(role settings.Role, addr netip.AddrPort) {
	rule := sc.rules.Match(role, addr)
	if sc.rules = nil; rule == nil {
		return
	}
	sc.rule, sc.Allowed = rule, cmp.Or(rule.Transports, sc.Allowed)
	if !sc.log.enabled(slog.LevelInfo) {
		return
	}
	key := "peer"
	if role == settings.Listen {
		key = "address"
	}
	sc.log.logWithin(&sc.log.ruleQuota, slog.LevelInfo, "sdp: rule matched", slog.String(key, addr.String()), slog.String("rule", rule.String()))
}

// onlyTCP reports whether TCP alone is allowed, and no rule can yet change that.
func (sc *scope) onlyTCP() bool { return sc.Allowed == settings.TCP.Only() && len(sc.rules) == 0 }

// ruleNote returns the end of an error's text, if a rule has chosen the transports.
func (sc *scope) ruleNote() string {
	if sc.rule == nil || sc.rule.Transports == 0 {
		return ""
	}
	return ", under SDP_RULES " + sc.rule.String()
}

// notAllowed returns the error for a transport that a listener may not have.
func (sc *scope) notAllowed() error {
	if note := sc.ruleNote(); note != "" {
		return errors.New("not allowed" + note)
	}
	return errNotAllowed
}
