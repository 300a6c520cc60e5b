package sdp

// Verify says when a connection over shared memory or RDMA needs proof that TCP leads to
// the same listener. The zero value leaves that to SDP_VERIFY.
type Verify uint8

// The values of SDP_VERIFY.
const (
	// VerifyAuto has a dial that may use TCP reach only the program that [net.Dial] would.
	// A listener also accepts diallers that bring no proof.
	VerifyAuto Verify = 1 + iota
	// VerifyRequire allows no such connection without the proof, so that the firewall's
	// rules for TCP govern them all.
	VerifyRequire
	// VerifyOff has a dial trust any listener that answers. It is for a rolling upgrade,
	// or for a network on which TCP is shut.
	VerifyOff
)
