package netpatch

// patches hooks exported methods wherever it can, because those don't change between releases.
var patches = []patch{
	{
		pkg: "net",
		hooks: []hook{
			// Package net has looked the name up by now, and makes one call for each address.
			{
				"sysDialer.doDialTCPProto", "(context.Context, *TCPAddr, *TCPAddr, int) (*TCPConn, error)",
				"if sdpnetC, sdpnetErr := $0.sdpnetDial($1, $2, $3, $4); sdpnetC != nil || sdpnetErr != nil { return sdpnetC, sdpnetErr }",
			},
			{
				"sysListener.listenTCPProto", "(context.Context, *TCPAddr, int) (*TCPListener, error)",
				"if sdpnetL, sdpnetErr := $0.sdpnetListen($1, $2, $3); sdpnetL != nil || sdpnetErr != nil { return sdpnetL, sdpnetErr }",
			},
			{"FileListener", "(*os.File) (Listener, error)", "if sdpnetHooks.Load() != nil { return sdpnetFileListener($1) }"},

			onListener("Accept", "() (Conn, error)", "$0.sdpnetAccept()"),
			onListener("AcceptTCP", "() (*TCPConn, error)", "$0.sdpnetAcceptTCP()"),
			onListener("Close", "() (error)", "$0.sdpnet.Close()"),
			onListener("File", "() (*os.File, error)", "$0.sdpnet.File()"),
			onListener("SetDeadline", "(time.Time) (error)", "$0.sdpnet.SetDeadline($1)"),
			onListener("SyscallConn", "() (syscall.RawConn, error)", "$0.sdpnet.SyscallConn()"),

			onConn("conn.Read", "([]byte) (int, error)", "Read(sdpnetNoEscape($1))"),
			onConn("conn.Write", "([]byte) (int, error)", "Write(sdpnetNoEscape($1))"),
			onConn("conn.writeBuffers", "(*Buffers) (int64, error)", "WriteBuffers($1)"),
			onConn("conn.Close", "() (error)", "Close()"),
			onConn("conn.File", "() (*os.File, error)", "File()"),
			onConn("conn.SetDeadline", "(time.Time) (error)", "SetDeadline($1)"),
			onConn("conn.SetReadDeadline", "(time.Time) (error)", "SetReadDeadline($1)"),
			onConn("conn.SetWriteDeadline", "(time.Time) (error)", "SetWriteDeadline($1)"),
			onConn("conn.SetReadBuffer", "(int) (error)", "SetReadBuffer($1)"),
			onConn("conn.SetWriteBuffer", "(int) (error)", "SetWriteBuffer($1)"),
			onConn("TCPConn.CloseRead", "() (error)", "CloseRead()"),
			onConn("TCPConn.CloseWrite", "() (error)", "CloseWrite()"),
			onConn("TCPConn.ReadFrom", "(io.Reader) (int64, error)", "ReadFrom($1)"),
			onConn("TCPConn.WriteTo", "(io.Writer) (int64, error)", "WriteTo($1)"),
			onConn("TCPConn.SetKeepAlive", "(bool) (error)", "SetKeepAlive($1)"),
			onConn("TCPConn.SetKeepAliveConfig", "(KeepAliveConfig) (error)", "SetKeepAliveConfig($1)"),
			onConn("TCPConn.SetKeepAlivePeriod", "(time.Duration) (error)", "SetKeepAlivePeriod($1)"),
			onConn("TCPConn.SetLinger", "(int) (error)", "SetLinger($1)"),
			onConn("TCPConn.SetNoDelay", "(bool) (error)", "SetNoDelay($1)"),
			onConn("TCPConn.MultipathTCP", "() (bool, error)", "MultipathTCP()"),
			// Package os splices and sends files only through package net's own RawConn, which this is not.
			onConn("TCPConn.SyscallConn", "() (syscall.RawConn, error)", "SyscallConn()"),

			// A plain connection would splice from the source's socket.
			{"TCPConn.readFrom", "(io.Reader) (int64, error)", "if sdpnetLacksSocket($1) { return genericReadFrom($0, $1) }"},
		},
		fields: map[string]string{"netFD": "sdpnet sdpnetConn", "TCPListener": "sdpnet sdpnetListener"},
		uses: map[string]string{
			"TCPConn.conn":                  "conn",
			"TCPListener.fd":                "*netFD",
			"conn.fd":                       "*netFD",
			"conn.ok":                       "() (bool)",
			"fileAddr":                      "string",
			"fileListener":                  "(*os.File) (Listener, error)",
			"genericReadFrom":               "(*TCPConn, io.Reader) (int64, error)",
			"mapErr":                        "(error) (error)",
			"netFD.laddr":                   "Addr",
			"netFD.net":                     "string",
			"netFD.pfd":                     "poll.FD",
			"netFD.raddr":                   "Addr",
			"sysDialer.Dialer":              "Dialer",
			"sysDialer.network":             "string",
			"sysListener.ListenConfig":      "ListenConfig",
			"sysListener.network":           "string",
			"tcpConnWithoutWriteTo.TCPConn": "*TCPConn",
		},
		unhooked: map[string][]string{"conn": {"LocalAddr", "RemoteAddr"}, "TCPConn": nil, "TCPListener": {"Addr"}},
	},
	{
		// gRPC reads its bytes with syscall.Read, inside RawConn.Read.
		pkg: "syscall",
		hooks: []hook{{
			"Read", "(int, []byte) (int, error)",
			"if sdpnetH := sdpnetHook.Load(); sdpnetH != nil { if sdpnetR := (*sdpnetH)($1); sdpnetR != nil { return sdpnetR(sdpnetNoEscape($2)) } }",
		}},
	},
}

// onConn passes a method's calls to the connection inside, if there is one.
func onConn(method, signature, call string) hook {
	return hook{method, signature, "if $0.ok() && $0.fd.sdpnet != nil { return $0.fd.sdpnet." + call + " }"}
}

// onListener does the same for a listener.
func onListener(method, signature, result string) hook {
	return hook{"TCPListener." + method, signature, "if $0 != nil && $0.sdpnet != nil { return " + result + " }"}
}
