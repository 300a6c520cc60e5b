package rsocket

import "github.com/sdpnet/sdpnet/internal/conntable"

func (c *Conn) Report(g *conntable.Gauges) {
	if c.gauges = g; !c.in.spilled {
		g.AddPinned(exposedSize + privateSize)
	}
}
