package main

import (
	"cmp"
	"errors"
	"flag"
	"maps"
	"net"
	"slices"
	"time"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp"
)

const probeHelp = `Usage: sdpctl probe HOST:PORT [FLAG]...

Connects over each transport in turn, and shows how long that took or why it
failed. Then it dials as a program would, under SDP_RULES and SDP_TRANSPORTS,
and shows which rule matched, which transport it got, and why if the proof
through TCP failed. The server sees connections that close with nothing sent.

  sdpctl probe 192.0.2.1:8080 --expect rdma

Exit status: 0 if that last dial connects, over the transport of --expect if
given; 1 if not.
`

type probeReport struct {
	OK         bool          `json:"ok"`
	Address    string        `json:"address"`
	Transports []attempt     `json:"transports"`
	Dial       attempt       `json:"dial"`
	Expect     sdp.Transport `json:"expect,omitempty"`
}

const noRule = "none"

type attempt struct {
	Transport sdp.Transport `json:"transport,omitempty"`
	OK        bool          `json:"ok"`
	Time      time.Duration `json:"time_ns"`
	Error     string        `json:"error,omitempty"`
	// FailedProof is why a dial that found a faster listener got TCP. It is a key of
	// sdp.Stats.FailedProofs.
	FailedProof string `json:"failed_proof,omitempty"`
	// Rule is the rule of SDP_RULES that matched Peer, or "none". Both are empty if there are no
	// rules, or if the dial named its transport or found no address.
	Rule string `json:"rule,omitempty"`
	Peer string `json:"peer,omitempty"`
}

var proofFailures = map[string]string{
	"not-held":    "TCP leads to another program, or through NAT or a proxy",
	"busy":        "the listener has TCP_DEFER_ACCEPT, no descriptor, or many clients waiting",
	"no-answer":   "the listener fell silent",
	"bad-message": "the listener sent a wrong message",
	"unsupported": "the listener is of the first release, or is another program's",
}

func defineProbe(flags *flag.FlagSet) action {
	var r probeReport
	timeout := timeoutFlag(flags)
	flags.Func("expect", "fail unless Dial gets this `TRANSPORT`: shm, rdma, rsocket or tcp", func(name string) error {
		return r.Expect.UnmarshalText([]byte(name))
	})
	return func(out *output, args []string) (err error) {
		if r.Address, err = peerArgument(args); err != nil {
			return err
		}
		if err := settingsErr(); err != nil {
			return err
		}
		// Under SDP_VERIFY=require the rows do proofs too, and the last dial does not repeat one that has failed.
		before := sdp.ReadStats()
		for _, t := range allTransports {
			a := try(r.Address, *timeout, t)
			a.Transport = t
			r.Transports = append(r.Transports, a)
		}
		r.Dial = try(r.Address, *timeout)
		r.Dial.FailedProof = failedProof(before, sdp.ReadStats())
		r.OK = r.Dial.OK && (r.Expect == 0 || r.Expect == r.Dial.Transport)
		return out.finish(r, r.OK)
	}
}

// failedProof returns the reason, if a dial between the two snapshots fell back for want of a proof.
func failedProof(before, after sdp.Stats) string {
	if after.Fallbacks["unproven"] == before.Fallbacks["unproven"] {
		return ""
	}
	for _, reason := range slices.Sorted(maps.Keys(after.FailedProofs)) {
		if after.FailedProofs[reason] > before.FailedProofs[reason] {
			return reason
		}
	}
	return ""
}

func dial(address string, timeout time.Duration, transports ...sdp.Transport) (net.Conn, error) {
	dialer := sdp.Dialer{Timeout: timeout, Transports: transports}
	return dialer.Dial("tcp", address)
}

func try(address string, timeout time.Duration, transports ...sdp.Transport) attempt {
	start := time.Now()
	c, err := dial(address, timeout, transports...)
	a := attempt{OK: err == nil, Time: time.Since(start), Error: explain(err)}
	var peer net.Addr
	if a.OK {
		a.Transport, peer = sdp.TransportOf(c), c.RemoteAddr()
		_ = c.Close() // nothing was written
	} else if op, ok := errors.AsType[*net.OpError](err); ok {
		peer = op.Addr
	}
	env, _ := settings.Read() // settingsErr has reported the error
	if peer, ok := peer.(*net.TCPAddr); ok && len(transports) == 0 && len(env.Rules) > 0 {
		a.Rule, a.Peer = noRule, peer.String()
		if rule := env.Rules.Match(settings.Dial, peer.AddrPort()); rule != nil {
			a.Rule = rule.String()
		}
	}
	return a
}

func (r probeReport) printText(out *output) {
	rows := [][]string{{"TRANSPORT", "TIME", "RESULT"}}
	for _, a := range r.Transports {
		result := "connected"
		if !a.OK {
			result = "failed: " + a.Error
		}
		rows = append(rows, []string{a.Transport.String(), formatTime(a.Time), result})
	}
	out.table(rows)
	if r.Dial.Rule == noRule {
		out.printf("\nNo rule of SDP_RULES matches %s.\n", r.Dial.Peer)
	} else if r.Dial.Rule != "" {
		out.printf("\nSDP_RULES %s matches %s.\n", r.Dial.Rule, r.Dial.Peer)
	}
	var why string
	if reason := r.Dial.FailedProof; reason != "" {
		why = " The proof failed: " + cmp.Or(proofFailures[reason], reason) + "."
	}
	switch {
	case !r.Dial.OK:
		out.printf("\nDial fails: %s\n", r.Dial.Error)
	case !r.OK:
		out.printf("\nDial uses %v, not %v.%s\n", r.Dial.Transport, r.Expect, why)
	default:
		out.printf("\nDial uses %v.%s\n", r.Dial.Transport, why)
	}
}
