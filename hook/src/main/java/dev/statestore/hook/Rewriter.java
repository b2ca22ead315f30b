package dev.statestore.hook;

import org.objectweb.asm.ClassReader;
import org.objectweb.asm.ClassVisitor;
import org.objectweb.asm.ClassWriter;
import org.objectweb.asm.Label;
import org.objectweb.asm.MethodVisitor;
import org.objectweb.asm.Opcodes;
import org.objectweb.asm.Type;

/**
 * Inserts calls to the hook classes into the engines' bytecode. The compiler does not check the hook names and
 * descriptors in these strings; {@code RewriterTest} does.
 */
abstract class Rewriter extends ClassVisitor {
    private static final String FLINK_HOOK = "dev/statestore/hook/FlinkHook";
    private static final String FLINK_COORDINATOR_HOOK = "dev/statestore/hook/FlinkCoordinatorHook";
    private static final String SPARK_LIVENESS_HOOK = "dev/statestore/hook/SparkLivenessHook";
    private static final String SPARK_EXECUTOR_HOOK = "dev/statestore/hook/SparkExecutorHook";
    private static final String SPARK_DRIVER_HOOK = "dev/statestore/hook/SparkDriverHook";
    private static final String SPARK_SETTINGS_HOOK = "dev/statestore/hook/SparkSettingsHook";
    private static final String SPARK_PROGRESS_HOOK = "dev/statestore/hook/SparkProgressHook";
    private static final String SPARK_FILE_SINK_HOOK = "dev/statestore/hook/SparkFileSinkHook";
    private static final String ROCKSDB_HOOK = "dev/statestore/hook/RocksDbHook";
    static final String OBJECT = "Ljava/lang/Object;";
    private static final String HANDLE = "Lorg/apache/flink/runtime/state/StreamStateHandle;";
    private static final String PATH = "Ljava/nio/file/Path;";
    private static final String REGISTRY = "Lorg/apache/flink/core/fs/CloseableRegistry;";
    private static final String HANDLE_AND_LOCAL_PATH =
            "Lorg/apache/flink/runtime/state/IncrementalKeyedStateHandle$HandleAndLocalPath;";

    /** Whether the class contains the method or call that identifies a supported engine version. */
    private boolean hasMatch;
    private String className;

    private Rewriter() {
        super(Opcodes.ASM9);
    }

    /**
     * Returns a visitor that instruments {@code method}, or {@code method} itself to leave it unchanged.
     * {@code signature} is the method's name followed by its descriptor.
     */
    abstract MethodVisitor rewriteMethod(String signature, MethodVisitor method);

    static byte[] instrumentFlinkDownloader(byte[] bytecode) {
        String lookup = "(" + OBJECT + PATH + OBJECT + ")Z";
        return new Rewriter() {
            @Override
            MethodVisitor rewriteMethod(String signature, MethodVisitor method) {
                switch (signature) {
                    case "downloadDataForStateHandle(" + PATH + HANDLE + REGISTRY + ")V": // 1.20
                        return markMatched(
                                insertCallAtEntry(method, signature, FLINK_HOOK, "serveFromCache", lookup, 2, 1, 3));
                    case "downloadDataForStateHandle(" + HANDLE + PATH + REGISTRY + ")V": // 2.x
                        return markMatched(
                                insertCallAtEntry(method, signature, FLINK_HOOK, "serveFromCache", lookup, 1, 2, 3));
                    case "canCopyPaths(" + HANDLE_AND_LOCAL_PATH + ")Z":
                        return insertCallBeforeReturn(
                                method, signature, FLINK_HOOK, "shouldCopyInBulk", "(Z" + OBJECT + ")Z", 1);
                    default:
                        return method;
                }
            }
        }.rewriteClass(bytecode);
    }

    static byte[] instrumentRocksDbException(byte[] bytecode) {
        return instrumentReturns("<init>", bytecode, ROCKSDB_HOOK, "onRocksDbException", "(" + OBJECT + ")V", 0);
    }

    static byte[] instrumentFlinkOptions(byte[] bytecode) {
        String descriptor = "(" + OBJECT + ")" + OBJECT;
        byte[] withDbOptions = instrumentReturns("getDbOptions()", bytecode, ROCKSDB_HOOK, "applyOptions", descriptor);
        return instrumentReturns("getColumnOptions()", withDbOptions, ROCKSDB_HOOK, "applyOptions", descriptor);
    }

    static byte[] instrumentFlinkResourceManager(byte[] bytecode) {
        byte[] withRegistration = instrumentReturns("registerTaskExecutorInternal(", bytecode,
                FLINK_COORDINATOR_HOOK, "onWorkerRegistered", "(" + OBJECT + OBJECT + OBJECT + ")V", 0, 1, 2);
        return instrumentReturns("closeTaskManagerConnection(", withRegistration,
                FLINK_COORDINATOR_HOOK, "onWorkerDisconnected", "(" + OBJECT + ")V", 1);
    }

    static byte[] instrumentFlinkRestartStrategy(byte[] bytecode) {
        return instrumentReturns("notifyFailure(Ljava/lang/Throwable;)Z", bytecode,
                FLINK_COORDINATOR_HOOK, "onFailure", "(Z" + OBJECT + OBJECT + ")Z", 0, 1);
    }

    static byte[] instrumentSparkHeartbeatReceiver(byte[] bytecode) {
        byte[] withRegistration =
                instrumentReturns("onExecutorAdded(", bytecode,
                        SPARK_LIVENESS_HOOK, "onExecutorAdded", "(" + OBJECT + OBJECT + ")V", 0, 1);
        return instrumentReturns("removeExecutor(Ljava/lang/String;)", withRegistration,
                SPARK_LIVENESS_HOOK, "onExecutorRemoved", "(" + OBJECT + ")V", 1);
    }

    /** Instruments the call site instead of Hadoop's {@code FileSystem}, which also copies the job's other files. */
    static byte[] instrumentSparkDownloader(byte[] bytecode) {
        String path = "Lorg/apache/hadoop/fs/Path;";
        return new CallSiteRewriter() {
            @Override
            boolean rewriteCall(String callee, MethodVisitor method) {
                boolean isCopy = callee.endsWith(".copyToLocalFile(" + path + path + ")V");
                if (isCopy) {
                    markMatched(method).visitMethodInsn(Opcodes.INVOKESTATIC, SPARK_EXECUTOR_HOOK,
                            "copyToLocalFile", "(" + OBJECT + OBJECT + OBJECT + ")V", false);
                }
                return isCopy;
            }
        }.rewriteClass(bytecode);
    }

    static byte[] instrumentSparkOptions(byte[] bytecode) {
        return new CallSiteRewriter() {
            @Override
            boolean rewriteCall(String callee, MethodVisitor method) {
                if (callee.startsWith("org/rocksdb/RocksDB.open(Lorg/rocksdb/Options;Ljava/lang/String;)")) {
                    markMatched(method).visitInsn(Opcodes.DUP2);
                    method.visitInsn(Opcodes.POP);
                } else if (callee.contains(".setTableFormatConfig(")) {
                    method.visitInsn(Opcodes.DUP);
                } else {
                    return false;
                }
                method.visitMethodInsn(
                        Opcodes.INVOKESTATIC, ROCKSDB_HOOK, "applyOptions", "(" + OBJECT + ")" + OBJECT, false);
                method.visitInsn(Opcodes.POP);
                return false;
            }
        }.rewriteClass(bytecode);
    }

    /**
     * Disables the strict capacity limit of the block cache. Spark 3.5 enables it, which fails tasks when the cache is
     * full. Later versions disable it.
     */
    static byte[] instrumentSparkBlockCache(byte[] bytecode) {
        return new CallSiteRewriter() {
            @Override
            boolean rewriteCall(String callee, MethodVisitor method) {
                if (callee.equals("org/rocksdb/LRUCache.<init>(JIZD)V")) {
                    // Replaces the boolean argument, which is below the double on the operand stack, with false.
                    int[] opcodes = {
                        Opcodes.DUP2_X1, Opcodes.POP2, Opcodes.POP, Opcodes.ICONST_0, Opcodes.DUP_X2, Opcodes.POP
                    };
                    for (int opcode : opcodes) {
                        markMatched(method).visitInsn(opcode);
                    }
                }
                return false;
            }
        }.rewriteClass(bytecode);
    }

    static byte[] instrumentSparkExecutorSettings(byte[] bytecode) {
        return instrumentReturns("sqlConfs()", bytecode,
                SPARK_SETTINGS_HOOK, "applyExecutorSettings", "(" + OBJECT + ")" + OBJECT);
    }

    static byte[] instrumentSparkDriverSettings(byte[] bytecode) {
        return instrumentReturns("validateSettings()", bytecode,
                SPARK_SETTINGS_HOOK, "applyDriverSettings", "(" + OBJECT + ")V", 0);
    }

    static byte[] instrumentSparkStateStoreCoordinator(byte[] bytecode) {
        return instrumentReturns("getLocation(", bytecode,
                SPARK_DRIVER_HOOK, "onLocationQuery", "(" + OBJECT + OBJECT + ")V", 0, 1);
    }

    static byte[] instrumentSparkProgressEvent(byte[] bytecode) {
        return instrumentReturns("<init>", bytecode, SPARK_PROGRESS_HOOK, "onQueryProgress", "(" + OBJECT + ")V", 0);
    }

    static byte[] instrumentSparkFileSink(byte[] bytecode) {
        return instrumentReturns("addBatch(J", bytecode,
                SPARK_FILE_SINK_HOOK, "onBatchAdded", "(" + OBJECT + "J)V", 0, 1);
    }

    static byte[] instrumentSparkRdd(byte[] bytecode) {
        return instrumentReturns("preferredLocations(", bytecode,
                SPARK_DRIVER_HOOK, "getPreferredLocations", "(" + OBJECT + OBJECT + OBJECT + ")" + OBJECT, 0, 1);
    }

    static byte[] instrumentSparkTaskSetManager(byte[] bytecode) {
        // The misspelled method name is Spark's.
        String signature = "isTaskExcludededOnExecOrNode(ILjava/lang/String;Ljava/lang/String;)Z";
        return instrumentReturns(signature, bytecode,
                SPARK_DRIVER_HOOK, "isTaskExcluded", "(Z" + OBJECT + "ILjava/lang/String;)Z", 0, 1, 2);
    }

    private abstract static class CallSiteRewriter extends Rewriter {
        /**
         * Emits instructions before a call. {@code callee} is the owner, name and descriptor of the called method.
         * Returns true to remove the original call.
         */
        abstract boolean rewriteCall(String callee, MethodVisitor method);

        @Override
        final MethodVisitor rewriteMethod(String signature, MethodVisitor method) {
            return new MethodVisitor(Opcodes.ASM9, method) {
                @Override
                public void visitMethodInsn(
                        int opcode, String owner, String name, String descriptor, boolean isInterface) {
                    if (!rewriteCall(owner + "." + name + descriptor, method)) {
                        super.visitMethodInsn(opcode, owner, name, descriptor, isInterface);
                    }
                }
            };
        }
    }

    /** See {@link #insertCallBeforeReturn}. */
    static byte[] instrumentReturns(
            String signaturePrefix, byte[] bytecode, String hookClass, String name, String descriptor, int... slots) {
        return instrumentMethods(signaturePrefix, bytecode, (rewriter, method, signature) ->
                insertCallBeforeReturn(method, signature, hookClass, name, descriptor, slots));
    }

    /**
     * At the start of the matching methods, calls the hook method {@code name} with the local variables in
     * {@code slots}. If the hook method returns an object, that replaces the first of those variables. If it returns
     * true, the instrumented method, which must be void, returns immediately.
     */
    static byte[] instrumentEntries(
            String signaturePrefix, byte[] bytecode, String hookClass, String name, String descriptor, int... slots) {
        return instrumentMethods(signaturePrefix, bytecode, (rewriter, method, signature) ->
                rewriter.insertCallAtEntry(method, signature, hookClass, name, descriptor, slots));
    }

    private interface CallInserter {
        MethodVisitor insertCall(Rewriter rewriter, MethodVisitor method, String signature);
    }

    private static byte[] instrumentMethods(String signaturePrefix, byte[] bytecode, CallInserter inserter) {
        return new Rewriter() {
            @Override
            MethodVisitor rewriteMethod(String signature, MethodVisitor method) {
                return signature.startsWith(signaturePrefix)
                        ? markMatched(inserter.insertCall(this, method, signature))
                        : method;
            }
        }.rewriteClass(bytecode);
    }

    final MethodVisitor markMatched(MethodVisitor method) {
        hasMatch = true;
        return method;
    }

    final byte[] rewriteClass(byte[] bytecode) {
        ClassReader reader = new ClassReader(bytecode);
        ClassWriter writer = new ClassWriter(reader, ClassWriter.COMPUTE_MAXS);
        cv = writer;
        className = reader.getClassName();
        reader.accept(this, 0);
        if (!hasMatch) {
            throw new UnsupportedOperationException("this engine version is not known to the hook");
        }
        return writer.toByteArray();
    }

    @Override
    public final MethodVisitor visitMethod(
            int access, String name, String descriptor, String genericSignature, String[] exceptions) {
        MethodVisitor method = super.visitMethod(access, name, descriptor, genericSignature, exceptions);
        // The prefix keeps static methods from matching: the inserted code assumes the slots of an instance method.
        return rewriteMethod(((access & Opcodes.ACC_STATIC) == 0 ? "" : "static ") + name + descriptor, method);
    }

    /** See {@link #instrumentEntries}. {@code slots} must hold objects that no long or double parameter precedes. */
    final MethodVisitor insertCallAtEntry(
            MethodVisitor method, String signature, String hookClass, String name, String descriptor, int... slots) {
        Type[] parameters = Type.getArgumentTypes(signature.substring(signature.indexOf('(')));
        String firstSlotType = slots[0] == 0 ? className : parameters[slots[0] - 1].getInternalName();
        return new MethodVisitor(Opcodes.ASM9, method) {
            @Override
            public void visitCode() {
                super.visitCode();
                for (int slot : slots) {
                    visitVarInsn(Opcodes.ALOAD, slot);
                }
                visitMethodInsn(Opcodes.INVOKESTATIC, hookClass, name, descriptor, false);
                if (descriptor.endsWith(OBJECT)) {
                    visitTypeInsn(Opcodes.CHECKCAST, firstSlotType);
                    visitVarInsn(Opcodes.ASTORE, slots[0]);
                } else if (descriptor.endsWith("Z")) {
                    Label originalCode = new Label();
                    visitJumpInsn(Opcodes.IFEQ, originalCode);
                    visitInsn(Opcodes.RETURN);
                    visitLabel(originalCode);
                    visitFrame(Opcodes.F_SAME, 0, null, 0, null);
                    // The original code may begin with a stack map frame, and two frames cannot share an offset.
                    visitInsn(Opcodes.NOP);
                }
            }
        };
    }

    /**
     * Before each return, calls the hook method {@code name} with the local variables in {@code slots}. A hook method
     * that is not void also receives the original return value as its first argument, and replaces that value.
     */
    private static MethodVisitor insertCallBeforeReturn(
            MethodVisitor method, String signature, String hookClass, String name, String descriptor, int... slots) {
        Type returnType = Type.getReturnType(signature.substring(signature.indexOf('(')));
        Type[] parameters = Type.getArgumentTypes(descriptor);
        return new MethodVisitor(Opcodes.ASM9, method) {
            @Override
            public void visitInsn(int opcode) {
                if (opcode == returnType.getOpcode(Opcodes.IRETURN)) {
                    for (int index = 0; index < slots.length; index++) {
                        Type parameter = parameters[parameters.length - slots.length + index];
                        visitVarInsn(parameter.getOpcode(Opcodes.ILOAD), slots[index]);
                    }
                    visitMethodInsn(Opcodes.INVOKESTATIC, hookClass, name, descriptor, false);
                    if (descriptor.endsWith(OBJECT)) {
                        visitTypeInsn(Opcodes.CHECKCAST, returnType.getInternalName());
                    }
                }
                super.visitInsn(opcode);
            }
        };
    }
}
