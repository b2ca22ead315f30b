package dev.statestore.hook;

import org.objectweb.asm.ClassWriter;
import org.objectweb.asm.MethodVisitor;
import org.objectweb.asm.Opcodes;
import org.objectweb.asm.Type;

/** Generates a minimal engine class. Every argument and return value in its code is zero or null. */
final class StubClass {
    private final String name;
    private final ClassWriter writer = new ClassWriter(ClassWriter.COMPUTE_MAXS);
    private int callCount;

    StubClass(String name) {
        this.name = name;
        writer.visit(Opcodes.V1_8, Opcodes.ACC_PUBLIC, name, null, "java/lang/Object", null);
    }

    String getName() {
        return name;
    }

    byte[] toBytecode() {
        return writer.toByteArray();
    }

    /** Adds an instance method or a constructor. {@code signature} is its name followed by its descriptor. */
    StubClass addMethod(String signature) {
        MethodVisitor method = beginMethod(signature);
        if (signature.startsWith("<init>")) {
            method.visitVarInsn(Opcodes.ALOAD, 0);
            method.visitMethodInsn(Opcodes.INVOKESPECIAL, "java/lang/Object", "<init>", "()V", false);
        }
        Type returnType = Type.getReturnType(getDescriptor(signature));
        pushZero(method, returnType);
        method.visitInsn(returnType.getOpcode(Opcodes.IRETURN));
        method.visitMaxs(0, 0);
        return this;
    }

    /** Adds a method that calls {@code signature} of the class {@code owner}. */
    StubClass addCall(int opcode, String owner, String signature) {
        MethodVisitor method = beginMethod("call" + callCount++ + "()V");
        if (opcode == Opcodes.INVOKESPECIAL) {
            method.visitTypeInsn(Opcodes.NEW, owner);
        } else if (opcode == Opcodes.INVOKEVIRTUAL) {
            method.visitInsn(Opcodes.ACONST_NULL);
        }
        for (Type argumentType : Type.getArgumentTypes(getDescriptor(signature))) {
            pushZero(method, argumentType);
        }
        method.visitMethodInsn(opcode, owner, getMethodName(signature), getDescriptor(signature), false);
        method.visitInsn(Opcodes.RETURN);
        method.visitMaxs(0, 0);
        return this;
    }

    private MethodVisitor beginMethod(String signature) {
        MethodVisitor method =
                writer.visitMethod(Opcodes.ACC_PUBLIC, getMethodName(signature), getDescriptor(signature), null, null);
        method.visitCode();
        return method;
    }

    private static String getMethodName(String signature) {
        return signature.substring(0, signature.indexOf('('));
    }

    private static String getDescriptor(String signature) {
        return signature.substring(signature.indexOf('('));
    }

    private static void pushZero(MethodVisitor method, Type type) {
        method.visitInsn(switch (type.getSort()) {
            case Type.VOID -> Opcodes.NOP;
            case Type.BOOLEAN, Type.INT -> Opcodes.ICONST_0;
            case Type.LONG -> Opcodes.LCONST_0;
            case Type.DOUBLE -> Opcodes.DCONST_0;
            default -> Opcodes.ACONST_NULL;
        });
    }
}
